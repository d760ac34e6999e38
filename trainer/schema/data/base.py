"""What every kind of data has."""

from typing import Annotated, Final, Literal, Self

from pydantic import Field, model_validator

from trainer.schema.base import Natural, PathText, Role, Seed, Spec, Text

Fraction = Annotated[float, Field(ge=0, lt=1)]
USUAL_VALID = 0.2
USUAL_FOLDS = 5
ALL_FOLDS: Final = "all"


class SplitSpec(Spec):
    """The keys that say how examples are split and weighted."""

    valid: Annotated[Fraction | PathText, Role.NEUTRAL] = USUAL_VALID
    """The validation set: a fraction of the examples (0 for none), or a path."""

    test: Annotated[Fraction | PathText, Role.NEUTRAL] = 0.0
    """The test set, on which the result is scored once: a fraction of the examples, or a path."""

    split_seed: Seed = 0
    """Chooses the held-out examples. Apart from `seed`, so that runs are scored on the same."""

    group: Text | None = None
    """A column or array, such as a patient's number: examples with one value stay in one split."""

    time: Text | None = None
    """A column or array of dates or numbers: the latest examples are held out, the test last."""

    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    """Cut all but the test set into this many folds, in place of `valid`. For text, stretches."""

    fold: Natural | Literal["all"] = 0
    """The fold to validate on, from 0. `all` trains a model for each, and predicts with their mean.

    With `all` there are 5 folds unless `folds` is set. A model may make it the default.
    """

    weight: Text | None = None
    """A column or array with each example's weight in the loss and the metrics. It is no input."""

    allow_drift: Annotated[bool, Role.NEUTRAL] = False
    """Use later data (held-out files, `input`) even if its values are far from the training
    data's, as those in another unit are. By default it is refused."""

    @property
    def has_folds(self) -> bool:
        """Whether folds take the place of `valid`."""
        return bool(self.folds or self.fold == ALL_FOLDS)

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        if self.fold == ALL_FOLDS:
            if self.time:
                raise ValueError(
                    "data.fold=all would train on the future of the rows that it scores. With "
                    "data.time, sweep over the folds: -m data.folds=5 data.fold=0,1,2,3,4."
                )
        elif self.folds is None and self.fold:
            raise ValueError("data.fold needs the number of folds. Set data.folds=5, for example.")
        elif self.folds and self.fold >= self.folds:
            raise ValueError(
                f"There is no data.fold={self.fold}: the folds go from 0 to {self.folds - 1}."
            )
        if self.has_folds and self.valid != type(self).model_fields["valid"].default:
            key = "data.folds" if self.folds else "data.fold=all"
            raise ValueError(f"With {key}, a fold is the validation set. Leave out data.valid.")
        if self.group and self.time:
            raise ValueError("Rows are split by data.group or by data.time. Give one of the two.")
        shares = (USUAL_VALID if self.valid is None else self.valid, self.test)
        held_out = any(isinstance(share, float) and share for share in shares)
        if (self.group or self.time) and not held_out:
            key = "data.group" if self.group else "data.time"
            raise ValueError(f"{key} needs a fraction in data.valid or data.test.")
        return self


class BaseDataSpec(SplitSpec):
    """The keys of every kind of data that lies in files."""

    path: Annotated[PathText | None, Role.NEUTRAL] = None
    """The file or folder. A run knows it by content, so it may move."""


HeldOut = Annotated[Fraction | PathText | None, Role.NEUTRAL]


class PresplitDataSpec(BaseDataSpec):
    """For kinds of data that may come with splits of their own, such as `train/` and `val/`."""

    valid: HeldOut = None  # type: ignore[assignment]
    """The validation set: a fraction (0 for none) or a path. By default the data's own, or 0.2."""

    test: HeldOut = None  # type: ignore[assignment]
    """The test set, scored once: a fraction or a path. By default the data's own, if it has one."""
