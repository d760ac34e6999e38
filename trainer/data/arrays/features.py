"""What is fitted to arrays."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.data.drift import Profile
from trainer.data.saved import Saved
from trainer.data.table.encoders import NumberEncoder
from trainer.signature import ArrayInputs


class ArraysFeatures(Saved):
    type: Literal["arrays"] = "arrays"
    shape: list[Annotated[int, Field(ge=1)]] = Field(min_length=1)
    mean: list[float]
    """One, or one for each index of the last axis. It also stands in for a NaN."""
    scale: list[Annotated[float, Field(gt=0)]] | None
    """None if the numbers are fed as they are."""
    codes_below: list[float | None] = Field(default_factory=list)
    """For each mean, or none: below this, a number of nines such as -9999 is a missing value."""
    encoders: dict[int, NumberEncoder] = Field(default_factory=dict)
    """By index of `mean`, in place of it and `scale`, where far values would flatten the rest."""
    inputs_name: str
    label_name: str
    peaks: Profile | None = None
    """Of the training examples' largest values."""
    columns: list[Profile | None] = Field(default_factory=list)
    """Of the training values at each index of the last axis, if it is short."""

    @model_validator(mode="after")
    def _fit_the_last_axis(self) -> Self:
        if {len(self.mean), len(self.scale or self.mean)} - {1, self.shape[-1]}:
            raise ValueError("the means and scales must be one, or as many as the last axis")
        if not all(0 <= at < len(self.mean) for at in self.encoders):
            raise ValueError("each encoder must be for one of the means")
        if len(self.codes_below) not in (0, len(self.mean)):
            raise ValueError("the bounds of codes must be as many as the means")
        if len(self.columns) not in (0, self.shape[-1]):
            raise ValueError("the profiles must be as many as the last axis")
        return self

    @property
    def inputs(self) -> ArrayInputs:
        return ArrayInputs(tuple(self.shape))

    def describe(self) -> list[str]:
        how = "as a whole" if len(self.mean) == 1 else "along the last axis"
        return [f"numbers: {f'standardized {how}' if self.scale else 'fed as they are'}"]
