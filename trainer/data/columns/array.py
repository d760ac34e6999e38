"""Arrays as inputs: their shape, and the scaling that is fitted to them."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trainer.data.columns.base import Features, Shown
from trainer.data.columns.number import NumberEncoder
from trainer.data.sources import Arrays
from trainer.data.statistics.drift import ValueProfile
from trainer.schema.data import DataSpec
from trainer.signature import INPUTS, ArrayInputs

_MOST_SHOWN = 64


class ArraysFeatures(Features):
    """How the numbers of an array are standardized, or that they are fed as they are."""

    type: Literal["arrays"] = "arrays"
    shape: list[Annotated[int, Field(ge=1)]] = Field(min_length=1)
    dtype: Literal["float32", "int32", "int64"] = "float32"
    """Integers, such as ids, are never scaled."""
    mean: list[float]
    """One, or one for each index of the last axis. It also stands in for a NaN."""
    scale: list[Annotated[float, Field(gt=0)]] | None
    """None if the numbers are fed as they are."""
    codes_below: list[float | None] = Field(default_factory=list)
    """For each mean, or none: below this, a number of nines such as -9999 is a missing value."""
    encoders: dict[int, NumberEncoder] = Field(default_factory=dict)
    """By index of `mean`, in place of it and `scale`, where far values would flatten the rest."""
    inputs_name: str
    label_name: str | None
    streamed: bool = False
    """Of a `data._target_`: whether it is read as training goes, or else once at the start."""
    peaks: ValueProfile | None = None
    """Of the training examples' largest values."""
    columns: list[ValueProfile | None] = Field(default_factory=list)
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
        return ArrayInputs(tuple(self.shape), self.dtype)

    def describe(self) -> list[str]:
        if self.dtype != "float32":
            return [f"numbers: fed as they are, as {self.dtype}"]
        how = "as a whole" if len(self.mean) == 1 else "along the last axis"
        return [f"numbers: {f'standardized {how}' if self.scale else 'fed as they are'}"]

    def show(self, examples: Arrays) -> Shown:
        numbers = examples[INPUTS].reshape(len(examples[INPUTS]), -1)[:, :_MOST_SHOWN]
        form = ".4g" if self.dtype == "float32" else "d"
        return [(f"input {at}", [format(x, form) for x in xs]) for at, xs in enumerate(numbers.T)]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        def form(each: Self) -> object:
            return len(each.mean), each.scale is None, each.dtype

        if form(earlier) != form(self):
            return self
        own = {"shape", "inputs_name", "label_name", "streamed"}
        # Otherwise the new arrays are checked against the old ones, whose scale they get.
        if (
            spec.allow_drift
            or earlier.shape != self.shape
            or not (earlier.peaks or earlier.columns)
        ):
            own |= {"peaks", "columns"}
        return earlier.model_copy(update={name: getattr(self, name) for name in own})
