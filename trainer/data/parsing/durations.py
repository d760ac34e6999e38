"""Reads a column's text as lengths of time."""

from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Column, Floats, as_mask
from trainer.data.parsing.numbers import NumberReader, has_value
from trainer.data.saved import Saved

_FEW_VALUES = 20
_SECONDS = {
    "years": 365.2425 * 86_400,
    "months": 365.2425 * 86_400 / 12,
    "weeks": 7 * 86_400,
    "days": 86_400,
    "hours": 3600,
    "minutes": 60,
    "seconds": 1,
}
_SIXTY = r"[0-5]\d(?:[.,]\d+)?"
_CLOCK = rf"(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>{_SIXTY})"


def _designated(*names: str) -> str:
    return "".join(rf"(?:(?P<{name}>-?\d+(?:[.,]\d+)?){name[0].upper()})?" for name in names)


_EVIDENT = [
    rf"(?P<minus>-)?{_CLOCK}",
    # As pandas and Python print one. A minus belongs to the days alone.
    rf"(?P<days>-?\d+) days?(?:,? \+?{_CLOCK})?",
    rf"(?P<minus>-)?P{_designated('years', 'months', 'weeks', 'days')}"
    rf"(?:T{_designated('hours', 'minutes', 'seconds')})?",
]
_AMOUNT = r"\d+(?:[.,]\d+)?"
_SPELT = (
    rf"(?P<minus>-)?(?:(?P<days>{_AMOUNT}) ?d(?:ays?)?,? ?)?"
    rf"(?:(?P<hours>{_AMOUNT}) ?h(?:rs?|ours?)?,? ?)?"
    rf"(?:(?P<minutes>{_AMOUNT}) ?m(?:ins?|inutes?)?,? ?)?"
    rf"(?:(?P<seconds>{_AMOUNT}) ?s(?:ecs?|econds?)?)?"
)
# The comma of `1,200 hours` may separate thousands, and that of `1,5 hours` cannot.
_GROUPED = r"(?:.*[^\d.:])?[1-9]\d{0,2},\d{3} ?[dhms].*"
_COMMA = r".*\d,\d.*"
_TWO_PARTS = {
    "hours": r"(?P<minus>-)?(?P<hours>\d+):(?P<minutes>[0-5]\d)",
    "minutes": rf"(?P<minus>-)?(?P<minutes>\d+):(?P<seconds>{_SIXTY})",
}


class Duration(Saved):
    """The notation of lengths of time, which are read as seconds."""

    type: Literal["duration"] = "duration"
    two_parts: Literal["hours", "minutes"] | None
    """What the 1 of `1:30` counts. None if training had no such cell."""

    @classmethod
    def fit(cls, column: Column) -> Self:
        if not column.matches(_TWO_PARTS["minutes"]).any():
            return cls(two_parts=None)
        # Beside `1:02:03`, or with a fraction, it is what a stopwatch shows.
        stopwatch = column.matches(r".*:.*[:.,].*").any()
        return cls(two_parts="minutes" if stopwatch else "hours")

    @property
    def symbol(self) -> str:
        return "seconds"

    def read(self, column: Column, numbers: NumberReader, way_out: str = "") -> Floats:
        if column.values is not None:
            return column.values
        forms = [*_EVIDENT, _SPELT, *([_TWO_PARTS[self.two_parts]] if self.two_parts else [])]
        texts, indices = column.distinct()
        seconds = _seconds(texts, forms)[indices]
        if (stray := has_value(column) & ~np.isfinite(seconds)).any():
            reason = f"is not a duration such as 01:02:03. Correct it or leave it empty{way_out}."
            raise column.refuse(stray, reason)
        if column.holds(",") and numbers.file_mark != "comma":
            unclear = column.matches(_GROUPED)
            if unclear.any() and unclear[column.matches(_COMMA)].all():
                raise column.refuse(
                    unclear,
                    "may have a decimal mark or a thousands separator. "
                    "Remove the separator, or set data.decimal=comma.",
                )
        return seconds


def is_duration(column: Column) -> bool:
    """Whether most of the cells that are not missing are meant as durations."""
    sample = column.sample()
    texts, indices = sample.distinct()
    # A few values such as `16:10` or `3d` are categories, and so are `7 days` and `never`.
    few = len(texts) <= _FEW_VALUES
    forms = _EVIDENT if few else [*_EVIDENT, _SPELT, _TWO_PARTS["minutes"]]
    read = ~np.isnan(_seconds(texts, forms))
    count, present = read[indices].sum(), has_value(sample).sum()
    return bool(count == present > 0 if few else 2 * count > present)


def _seconds(texts: pa.StringArray, forms: list[str]) -> Floats:
    """Parse durations, with NaN for a text that has none of the forms."""
    seconds = np.full(len(texts), np.nan)
    for form in forms:
        found = pc.extract_regex(texts, f"^{form}$")
        matched = as_mask(found.is_valid())
        found = found.drop_null()
        total, given = np.zeros(len(found)), np.zeros(len(found), np.bool_)
        for name in _SECONDS:
            if name in found.type.names:
                digits = pc.replace_substring(found.field(name), ",", ".")
                total += (
                    np.asarray(pc.utf8_lpad(digits, 1, "0").cast(pa.float64())) * _SECONDS[name]
                )
                given |= as_mask(pc.not_equal(digits, ""))
        if "minus" in found.type.names:
            total[as_mask(pc.equal(found.field("minus"), "-"))] *= -1
        seconds[matched] = np.where(given, total.round(9), np.nan)
    return seconds
