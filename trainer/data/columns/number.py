"""Numbers as inputs: plain ones, those with a unit, and durations."""

import re
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from trainer.data.cells import Column, Floats
from trainer.data.columns.base import (
    BEYOND_TRAINING,
    EMPTY,
    Encoded,
    Encoder,
    Fitting,
    LeftOut,
    remark,
    way_out,
)
from trainer.data.parsing.categories import (
    declaring,
)
from trainer.data.parsing.codes import are_codes
from trainer.data.parsing.dates import SERIAL, CellReader
from trainer.data.parsing.durations import Duration, is_duration
from trainer.data.parsing.times import read_times
from trainer.data.parsing.units import Notation, fit_notation, read_numbers
from trainer.data.statistics.drift import ValueProfile
from trainer.data.statistics.outliers import (
    fit_codes_below,
    shortened_gaps,
    spread,
    without_codes,
    without_outliers,
)
from trainer.schema.data.table import ColumnKind
from trainer.signature import Block
from trainer.wording import quoted

FEWEST_ROWS = 10
"""The rows that it takes to judge a later file."""
EMPTIED = "Every value is missing, and none was in training."
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|row|unnamed: 0|column_1)|.*[a-z]I[dD]")
_DATE_NAME = re.compile(
    r"(?i:(?<![a-z])(dates?|datum|fecha|day|dt|datetime|timestamp|dob|when)(?![a-z])|_(at|on)$"
    r"|(birth|dte)day|(birth|start|end|due|order|ship|sale)date)|[a-z]Da(te|y)(?![a-z])"
)
_AMOUNT_NAME = re.compile(r"(?i)(per|to)[ _-]?da(te|y)|/ ?day|\d[ _-]?day")
# A spreadsheet counts days from 1900. These are the years 1927 to 2064.
_SERIAL_DAYS = (10_000, 60_000)
_RECENT_DAYS = (36_526, 47_483)  # the years 2000 to 2029
_FEWEST_TICKS = 20
_EVEN_SHARE = 0.95  # rows may have been dropped since they were counted
_LINEAR = 1 - 1e-9


class NumberEncoder(Encoder):
    """Encodes `(value - mean) / scale`, and a flag for "missing" if training saw any."""

    title: ClassVar[str] = "numeric"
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
    profile: ValueProfile | None = None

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
    def blocks(self) -> list[Block]:
        return [Block("number", 1), *[Block("flag", 1)] * self.flags_missing]

    def read(self, column: Column, reader: CellReader) -> Floats:
        return without_codes(read_numbers(column, reader, self.notation), self.codes_below)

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

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        values = self.read(column, reader)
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

    def mismatch(self, column: Column, reader: CellReader, series: bool) -> str | None:
        if self.profile is None:
            return None
        if column.ticks is not None and self.notation is None:
            return "The values are durations, and in training they were plain numbers."
        values = self.read(column, reader)
        if not self.flags_missing and len(values) >= FEWEST_ROWS and np.isnan(values).all():
            return EMPTIED
        return self.profile.mismatch(values, series)

    def value_of(self, inputs: Encoded) -> float | None:
        """The number that one example's inputs stand for. None if it was missing."""
        return None if self.flags_missing and inputs[1] else self.restored(float(inputs[0]))

    def show(self, inputs: Encoded) -> str:
        return "" if (value := self.value_of(inputs)) is None else f"{value:.6g}"

    def detail(self) -> str:
        return f" ({self.notation.symbol})" if self.notation else ""

    def extended_by(self, new: Self) -> Self:
        # Only numbers that were fitted under `data.normalize=false` have no bounds.
        return self if (self.bounds is None) == (new.bounds is None) else new


def suits(column: Column, fitting: Fitting) -> bool:
    return fitting.reader.is_numeric(column) and (column is fitting.time or not are_codes(column))


def fit(column: Column, fitting: Fitting, declared: bool) -> NumberEncoder | LeftOut | ColumnKind:
    return _fit(column, fit_notation(column, fitting.reader), fitting, declared)


def suits_duration(column: Column, fitting: Fitting) -> bool:
    return is_duration(column)


def fit_duration(
    column: Column, fitting: Fitting, declared: bool
) -> NumberEncoder | LeftOut | ColumnKind:
    return _fit(column, Duration.fit(column), fitting, declared)


def _fit(
    column: Column, notation: Notation | None, fitting: Fitting, declared: bool
) -> NumberEncoder | LeftOut | ColumnKind:
    written = read_numbers(column, fitting.reader, notation, way_out(column))
    below = fit_codes_below(written[fitting.rows]) if fitting.normalize and not declared else None
    every = without_codes(written, below)
    if np.isnan(values := every[fitting.rows]).all():
        return EMPTY
    way_in = declaring(column, "duration" if isinstance(notation, Duration) else "number")
    if not (declared or notation):
        if _numbers_the_rows(column.name, values):
            reason = f"it looks like an identifier. To use it, {way_in}"
            return LeftOut(reason, identifier=True)
        if fitting.normalize and _has_serial_dates(column, written):
            fitting.remarks.append(
                f"Column {quoted(column.name)} is read as a spreadsheet's serial dates. "
                f"If they are plain numbers, {way_in}."
            )
            return "date"
        if _RECENT_DAYS[0] <= np.nanmin(values) < np.nanmax(values) < _RECENT_DAYS[1]:
            fitting.remarks.append(
                f"Column {quoted(column.name)} is read as numbers. If they are a "
                f"spreadsheet's serial dates, {declaring(column, 'date')}."
            )
    if not declared and (column is fitting.time or _counts_the_time(values, fitting)):
        return LeftOut(f"{BEYOND_TRAINING}. To use it, {way_in}")
    if (coded := np.isnan(every) & ~np.isnan(written)).any():
        fitting.remarks.append(
            f"Column {quoted(column.name)}: {quoted(column.text(int(coded.argmax())))} is read "
            f"as a missing value. If it is a real one, {way_in}."
        )
    reading = {"notation": notation, "codes_below": below, "profile": ValueProfile.fit(values)}
    return NumberEncoder.fit(column.name, values, fitting.normalize).model_copy(update=reading)


def _numbers_the_rows(name: str, values: Floats) -> bool:
    return bool(
        _IDENTIFIER_NAME.fullmatch(name)
        and (values == values.round()).all()
        and np.diff(np.sort(values)).all()
    )


def _counts_the_time(values: Floats, fitting: Fitting) -> bool:
    """Whether the numbers are `data.time` over again, as a counter or a timestamp is.

    A measurement is not, however steadily it rises.
    """
    if fitting.time is None:
        return False
    known = ~np.isnan(values)
    times, values = read_times(fitting.time, fitting.reader)[fitting.rows][known], values[known]
    steps = np.diff(values[np.lexsort((values, times))])
    if (steps < 0).any() or len(rises := steps[steps > 0]) < _FEWEST_TICKS or not np.ptp(times):
        return False
    evenly = np.isclose(rises, np.median(rises), atol=0).mean() >= _EVEN_SHARE
    return bool(evenly or np.corrcoef(times, values)[0, 1] > _LINEAR)


def _has_serial_dates(column: Column, values: Floats) -> bool:
    return bool(
        _DATE_NAME.search(column.name)
        and not _AMOUNT_NAME.search(column.name)
        and _SERIAL_DAYS[0] <= np.nanmin(values) <= np.nanmax(values) <= _SERIAL_DAYS[1]
        and column.matches(SERIAL)[~np.isnan(values)].all()
    )
