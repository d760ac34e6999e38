"""What is fitted to time series: their columns, their step, and each one's scale."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field

from trainer.data.cells import Floats
from trainer.data.columns.base import Features, LabelEncoder
from trainer.data.parsing.clock import Clock
from trainer.data.parsing.units import Notation
from trainer.schema.data import DataSpec, SeriesSpec
from trainer.schema.data.reading import DecimalMark
from trainer.signature import Inputs, SeriesInputs, Target
from trainer.wording import counted, listing

SeriesName = tuple[str, ...]
"""The cells of `data.group`, and then the name of the column."""


class Scale(NamedTuple):
    """A model sees a series as `(value - mean) / deviation`."""

    mean: float
    deviation: float
    naive_error: float
    """The mean absolute change over a season, which `mase` divides by. 0 if there is none."""

    @classmethod
    def fit(cls, values: Floats, season: int) -> Self:
        """Fit it to values on even steps, with NaN for missing ones."""
        known, changes = values[~np.isnan(values)], np.abs(values[season:] - values[:-season])
        changes = changes[~np.isnan(changes)]
        mean, deviation = (known.mean(), known.std()) if np.ptp(known) else (known[0], 0.0)
        # What repeats exactly, as a sine does, still differs by its rounding.
        naive_error = changes.mean() if (changes > 1e-9 * deviation).any() else 0.0
        return cls(float(mean), float(deviation or abs(mean) or 1), float(naive_error))


class SeriesFeatures(Features):
    """An example is the history of one series up to one step."""

    type: Literal["series"] = "series"
    time: str
    time_of_day: str | None = None
    """The column of hours and minutes, if `time` has only the dates."""
    groups: list[str]
    columns: dict[str, Notation | None] = Field(min_length=1)
    codes_below: dict[str, float]
    """By column, the bound under which a number such as -9999 stands for a missing value."""
    unused: list[str]
    decimal: DecimalMark | None
    clock: Clock
    context: int = Field(ge=1)
    horizon: int = Field(ge=1)
    season: int = Field(ge=1)
    trained_before: int
    """The first step after the training rows."""
    scales: list[tuple[SeriesName, Scale]]
    """Of the series that were trained on, by their training rows."""

    @property
    def inputs(self) -> SeriesInputs:
        return SeriesInputs((2, self.context), horizon=self.horizon, season=self.season)

    @property
    def names(self) -> list[str]:
        return [*self.keys, *self.columns]

    @property
    def keys(self) -> list[str]:
        """The columns that say which row is which."""
        return [*self.groups, self.time, *filter(None, [self.time_of_day])]

    def answer_keys(self, answers: Iterable[str]) -> list[str]:
        """Name the columns that say what a forecast's row is of: its group, column and time."""
        taken = {"series", "step", *answers}
        *groups, time = (f"input_{n}" if n in taken else n for n in (*self.groups, self.time))
        return [*groups, "series", time]

    @cached_property
    def scale_of(self) -> dict[SeriesName, Scale]:
        return dict(self.scales)

    def describe(self) -> list[str]:
        by = f", by {listing(self.groups)}" if self.groups else ""
        return [
            f"{len(self.scales):,} series{by}",
            f"time: {listing(self.keys[len(self.groups) :])}, in steps of {self.clock.describe()}",
            f"history: {counted(self.context, 'step')}; season: {counted(self.season, 'step')}",
            *([f"unused: {listing(self.unused, most=20)}"] if self.unused else []),
        ]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        assert isinstance(spec, SeriesSpec)
        follows = spec.context == "auto" and earlier.context >= self.season
        return self.model_copy(update={"context": earlier.context}) if follows else self

    def differences(self, earlier: Self) -> Iterator[str]:
        for name in ("context", "horizon", "season"):
            if getattr(earlier, name) != getattr(self, name):
                yield f"It had data.{name}={getattr(earlier, name)}."


class SeriesLabel(LabelEncoder):
    """The values that follow a history, on its scale, with NaN where one is missing."""

    type: Literal["forecast"] = "forecast"
    columns: list[str]
    levels: list[float]
    """Of the predicted quantiles, if there are any."""

    def target(self, inputs: Inputs) -> Target:
        assert isinstance(inputs, SeriesInputs)
        quantiles = dict.fromkeys(self.levels, 0.0)
        return Target(self.type, shape=(inputs.horizon,), quantiles=quantiles, season=inputs.season)

    def describe(self) -> str:
        return f"the next values of {listing(self.columns, most=20)}"
