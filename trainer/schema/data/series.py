"""`data=series`."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.schema.base import (
    Auto,
    Conflict,
    Count,
    DataClues,
    Natural,
    Role,
    RunFacts,
    Suitability,
    Text,
)
from trainer.schema.data.base import USUAL_VALID, BaseDataSpec, Fraction
from trainer.schema.data.reading import ReadingSpec

MAX_STEPS = 2**13
"""Of a history or a horizon."""
STEP = re.compile(r"(\d+(?:\.\d+)?)? ?(s|min|h|day|business_day|week|month|quarter|year)s?")

Steps = Annotated[Count, Field(le=MAX_STEPS)]
Names = Text | Annotated[list[Text], Field(min_length=1)] | None
Moment = Annotated[Text | int | float | None, Role.NEUTRAL]


class SeriesSpec(ReadingSpec, BaseDataSpec):
    """Numbers over time, in a table with a row for each moment. `horizon` implies this type."""

    type: Literal["series"] = "series"

    horizon: Steps | None = None
    """How many steps ahead to forecast."""

    time: Text | None = None
    """The column of dates or numbers that says when. By default the only column of dates."""

    label: Names = None
    """The column to forecast, or a list. By default every column of numbers."""

    group: Names = None  # type: ignore[assignment]
    """The column that says which series a row belongs to, or a list of them.

    By default the columns of text, if moments repeat and these tell their rows apart.
    """

    ignore: list[Text] = Field(default_factory=list)
    """Columns that are neither a series nor its name."""

    step: Auto | Text | Annotated[float, Field(gt=0)] = "auto"
    """The time between rows: `15min`, `6h`, `day`, `business_day`, `week`, `month`, `quarter`,
    `year`, or a number. If it is set, times may be off by a quarter of a step."""

    context: Steps | Auto = "auto"
    """How many steps of history the model sees. `auto` goes by the horizon and the season."""

    season: Steps | Auto = "auto"
    """The steps after which the pattern repeats, for `mase` and the seasonal naive forecast.

    `auto` is a day for shorter steps, a week for days, a year for longer ones, and 1 for numbers.
    """

    valid: Annotated[Fraction | Natural, Role.NEUTRAL] = USUAL_VALID
    """The validation set, which follows the training rows: a fraction, or a number of steps."""

    test: Annotated[Fraction | Natural, Role.NEUTRAL] = 0.0
    """The test set, which comes last: a fraction, or a number of steps."""

    train: Annotated[Count | None, Role.NEUTRAL] = None
    """The number of steps to train on, from the first. What follows the test set is then unused."""

    valid_from: Moment = None
    """The first moment of the validation set, in place of `valid`."""

    test_from: Moment = None
    """The first moment of the test set, in place of `test`."""

    unused_from: Moment = None
    """The first moment that belongs to no split."""

    repeats: Annotated[Literal["refuse", "mean", "sum", "last"], Role.NEUTRAL] = "refuse"
    """What becomes of different values of one series at one moment. `last` goes by the file."""

    missing: Annotated[list[Text], Role.NEUTRAL] = Field(default_factory=list)
    """More ways in which the table spells a missing cell, in any column: `[unknown, -9999]`."""

    @field_validator("step")
    @classmethod
    def _is_a_step(cls, step: str | float) -> str | float:
        if isinstance(step, str) and step != "auto":
            count, unit = found.groups("1") if (found := STEP.fullmatch(step)) else ("0", "")
            if not float(count) or (unit not in ("s", "min", "h") and not count.isdecimal()):
                raise ValueError(
                    "Give a step such as 30s, 15min, 6h, day, business_day, 2weeks, month, quarter "
                    "or year, or a number."
                )
        return step

    @field_validator("valid", "test", mode="before")
    @classmethod
    def _is_no_file(cls, size: object) -> object:
        if isinstance(size, str):
            raise ValueError(
                "Series are split by time, so give a fraction or a number of steps. To score "
                "another file after training, use mode=eval input=FILE."
            )
        return size

    @model_validator(mode="after")
    def _one_way_to_split(self) -> Self:
        for name, usual in (("valid", USUAL_VALID), ("test", 0)):
            if getattr(self, f"{name}_from") is not None and getattr(self, name) != usual:
                raise ValueError(f"data.{name}_from takes the place of data.{name}. Give one.")
        moments = (self.valid_from, self.test_from, self.unused_from)
        if self.train and (moments != (None,) * 3 or 0 < self.valid < 1 or 0 < self.test < 1):
            raise ValueError(
                "With data.train, give data.valid and any data.test as numbers of steps too."
            )
        return self

    @classmethod
    def suitability(cls, data: DataClues) -> Suitability:
        if "horizon" in data.keys:
            return Suitability.IMPLIED
        return Suitability.BEST if data.model == "forecaster" else Suitability.NONE

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if self.horizon is None:
            yield Conflict("data.horizon", "Say how many steps ahead to forecast: data.horizon=24.")
        for name in ("folds", "fold", "split_seed", "weight", "allow_drift"):
            if getattr(self, name):
                reason = "data=series has no use for it: it splits by time, and weighs all alike."
                yield Conflict(f"data.{name}", reason)
        if "auto" not in (self.season, self.context) and int(self.season) > int(self.context):
            reason = f"A history must hold a season, and data.season is {self.season}."
            yield Conflict("data.context", reason, ("data.season",))
