"""Encoders: each turns one column into some of the model's inputs."""

from collections import Counter
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.drift import Profile
from trainer.data.outliers import shortened_gaps, spread, without_codes, without_outliers
from trainer.data.saved import Saved
from trainer.data.table.categories import ABSENT, UNKNOWN, commonest_first, count_values, look_up
from trainer.data.table.cells import Column, Floats, Indices
from trainer.data.table.numbers import NumberReader
from trainer.data.table.units import Notation, read_numbers
from trainer.wording import counted, listing, quoted

MAX_CATEGORIES = 100

_FEWEST_ROWS = 10
_EMPTIED = "Every value is missing, and none was in training."

Inputs = NDArray[np.float32]


class NumberEncoder(Saved):
    """`(value - mean) / scale`, followed by a flag for "missing" if training saw any."""

    type: Literal["number"] = "number"
    column: str
    fill: float
    flags_missing: bool
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)
    bounds: tuple[float, float] | None = None
    """Values are capped to these first."""
    knots: Annotated[list[tuple[float, float]], Field(min_length=2)] | None = None
    """Then they go through this rising, piecewise linear function, which shortens long gaps."""
    notation: Notation | None = None
    codes_below: float | None = None
    """Below this, a number of nines such as -9999 stands for a missing value."""
    profile: Profile | None = None

    @classmethod
    def fit(cls, column: str, values: Floats, normalize: bool) -> Self:
        known = np.sort(values[~np.isnan(values)])
        fill, flags_missing = float(known[len(known) // 2]), len(known) < len(values)
        if not normalize:
            return cls(column=column, fill=fill, flags_missing=flags_missing)
        usual = without_outliers(known)
        low, high = float(usual[0]), float(usual[-1])
        span = high - low
        if line := shortened_gaps(usual):
            usual = np.interp(usual, *line)
        return cls(
            column=column,
            fill=fill,
            flags_missing=flags_missing,
            mean=float(usual.mean()) if span else low,
            scale=spread(usual) if span else 1.0,
            bounds=(low - span, high + span),
            knots=np.transpose(line).tolist() if line else None,
        )

    @property
    def width(self) -> int:
        return 1 + self.flags_missing

    def read(self, column: Column, numbers: NumberReader) -> Floats:
        return without_codes(read_numbers(column, numbers, self.notation), self.codes_below)

    def standardized(self, values: Floats) -> Floats:
        values = np.where(np.isnan(values), self.fill, values)
        if self.bounds:
            values = values.clip(*self.bounds)
        if self.knots:
            values = np.interp(values, *np.transpose(self.knots))
        return (values - self.mean) / self.scale

    def restored(self, standardized: float) -> float:
        """The value that an input stands for."""
        value = standardized * self.scale + self.mean
        if self.knots:
            knots, places = np.transpose(self.knots)
            return float(np.interp(value, places, knots))
        # A zero comes back as float32's rounding error.
        return value if abs(value) > 1e-6 * abs(self.mean) else 0.0

    def encode(self, column: Column, numbers: NumberReader, out: Inputs) -> str | None:
        """Fill `out`, which has a row per input. Returns what the user should hear of it."""
        values = self.read(column, numbers)
        missing = np.isnan(values)
        out[0] = self.standardized(values)
        if self.flags_missing:
            out[1] = missing
        low, high = self.bounds or (0, 0)
        if low < high and len(far := np.flatnonzero((values < low) | (values > high))):
            return remark(column, far, "far outside the usual range, and capped")
        if not self.flags_missing and len(gaps := np.flatnonzero(missing)):
            return remark(column, gaps, "missing, and filled with the training median")
        return None

    def mismatch(self, column: Column, numbers: NumberReader, series: bool) -> str | None:
        """How a later file's column is unlike the training rows', if it is."""
        if self.profile is None:
            return None
        if column.ticks is not None and self.notation is None:
            return "The values are durations, and in training they were plain numbers."
        values = self.read(column, numbers)
        if not self.flags_missing and len(values) >= _FEWEST_ROWS and np.isnan(values).all():
            return _EMPTIED
        return self.profile.mismatch(values, series)


class CategoryEncoder(Saved):
    """One-hot, followed by a flag for "any other" and one for "missing" if training saw any."""

    type: Literal["category"] = "category"
    column: str
    categories: list[str]
    flags_other: bool
    flags_missing: bool
    complete: bool = False
    """The training rows suggest that there are few other categories, if any."""

    @classmethod
    def fit(cls, column: Column, counts: Counter[str], rows: Indices) -> Self:
        # New ones are to be expected where many are rare, or where they take turns, as months do.
        rare = sum(count == 1 for count in counts.values())
        changes = int(np.count_nonzero(np.diff(column.take(rows).distinct()[1])))
        complete = 20 * rare < counts.total() and changes > 2 * len(counts)
        return cls(
            column=column.name,
            categories=sorted(commonest_first(counts)[:MAX_CATEGORIES]),
            flags_other=len(counts) > MAX_CATEGORIES,
            flags_missing=counts.total() < len(rows),
            complete=complete and 1 < len(counts) <= MAX_CATEGORIES,
        )

    @property
    def width(self) -> int:
        return len(self.categories) + self.flags_other + self.flags_missing

    def read(self, column: Column, numbers: NumberReader) -> Floats:
        """Each cell's index among the categories, or ABSENT, or UNKNOWN."""
        if column.values is not None:
            return column.values
        return look_up(column, self.categories).astype(np.float64)

    def encode(self, column: Column, numbers: NumberReader, out: Inputs) -> str | None:
        indices = self.read(column, numbers).astype(np.int64)
        known = np.flatnonzero(indices >= 0)
        out[indices[known], known] = 1
        if self.flags_other:
            out[len(self.categories)] = indices == UNKNOWN
        if self.flags_missing:
            out[-1] = indices == ABSENT
        if self.flags_other or not len(unseen := np.flatnonzero(indices == UNKNOWN)):
            return None
        return remark(column, unseen, "not seen in training, and read as no category")

    def mismatch(self, column: Column, numbers: NumberReader, series: bool) -> str | None:
        if not self.complete or len(column.lines) < _FEWEST_ROWS:
            return None
        indices = self.read(column, numbers)
        if (indices == ABSENT).all():
            return None if self.flags_missing else _EMPTIED
        unseen = count_values(column, np.flatnonzero(indices == UNKNOWN))
        if (
            series
            or len(unseen) < 2
            or unseen.total() < max(_FEWEST_ROWS, 9 * (indices >= 0).sum())
        ):
            return None
        return (
            f"Nearly all values are new: {listing(commonest_first(unseen), most=5)}. "
            f"In training they were: {listing(self.categories, most=5)}."
        )


def remark(column: Column, rows: NDArray[np.intp], what: str) -> str:
    return (
        f"{column.path.name}, column {quoted(column.name)}: {counted(len(rows), 'value')} {what} "
        f"(first {quoted(column.text(int(rows[0])))}, {column.where(int(rows[0]))})."
    )
