"""Parses the times of a series, as time that has passed and as the local clock shows it."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.cells import Column, Floats, Indices
from trainer.data.parsing.dates import DAY, CellReader, is_date
from trainer.data.parsing.durations import is_duration
from trainer.data.parsing.numbers import has_value
from trainer.data.parsing.times import read_times
from trainer.data.parsing.zones import offsets_on_the_wall, on_training_clock, stated_zones
from trainer.schema.data.reading import DateOrder

Style = Literal["number", "quarter", "month", "date"]

_YEAR, _MONTH = r"(?:19|20)\d\d", r"(?:0[1-9]|1[0-2])"
_COMPACT = rf"{_YEAR}{_MONTH}(?:0[1-9]|[12]\d|3[01])?"
_QUARTER = r"(?i:\d{4}[- ]?q[1-4]|q[1-4][-/ ]?\d{4})"
_ANY_YEAR, _ANY_MONTH = r"(?:1[5-9]|2[0-2])\d\d", r"(?:0?[1-9]|1[0-2])"
_THREE_LETTERS = r"(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_NAMED_MONTH = rf"{_THREE_LETTERS}[a-zA-Z]{{0,6}}\.?[- ]"
_PERIOD = rf"{_QUARTER}|{_ANY_YEAR}[-/M]{_ANY_MONTH}|(?:{_ANY_MONTH}[-/]|{_NAMED_MONTH}){_ANY_YEAR}"
_SHORT_MONTH = rf"{_THREE_LETTERS}[- ]'?\d\d|\d\d?[- ]{_THREE_LETTERS}"
_AS_DATES = [
    *((rf"(?i)^(\d{{4}})[- ]?q{at + 1}$", rf"\1-{3 * at + 1}-1") for at in range(4)),
    *((rf"(?i)^q{at + 1}[-/ ]?(\d{{4}})$", rf"\1-{3 * at + 1}-1") for at in range(4)),
    (r"^(\d{4})(?:[-/M](\d\d?)|(\d\d))$", r"\1-\2\3-1"),
    (r"^(\d\d?)[-/](\d{4})$", r"\2-\1-1"),
    (r"^(\pL{3,9})\.?[- ](\d{4})$", r"1 \1 \2"),
]
_ZONE = r"(?i)(\d:\d\d[^-+]*?) ?(?:z|utc|gmt)?(?:[-+]\d\d:?(?:\d\d)?)?$"
_MOSTLY = 0.9


@dataclass(frozen=True)
class Moments:
    """A time for each row: a number, or seconds since 1970."""

    elapsed: Floats
    """In UTC, if the zone is known."""
    wall: Floats
    """By the local clock, which daylight saving puts forward and back."""
    style: Style
    order: DateOrder = "auto"
    zone: str | None = None
    has_offsets: bool = False
    """Whether the cells state their zone."""


def holds_dates(column: Column) -> bool:
    """Whether a column is meant as dates, months or quarters."""
    sample = column.sample()
    return is_date(column) or _all_match(sample, _COMPACT) or _all_match(sample, _PERIOD)


def refuse_short_months(column: Column) -> None:
    """Refuse a column of months such as `Jan-10`, as a spreadsheet shows and exports them."""
    if _all_match(column, _SHORT_MONTH):
        raise column.refuse(
            has_value(column),
            "does not show its year: the number may be a day, or a year of any century. "
            "Save the years with four digits, as in 2010-01 or Jan-2010.",
        )


def read_moments(
    column: Column,
    reader: CellReader,
    groups: Indices,
    dated: bool | None = None,
    usual: DateOrder = "auto",
) -> Moments:
    """Parse a time for each row. `groups` numbers the series of each.

    `dated` and `usual` say whether the training file had dates, and their order of day and month.
    """
    column.require(~has_value(column), np.arange(len(groups)), "data.time")
    if dated is None:
        dated = holds_dates(column) or not (reader.is_numeric(column) or is_duration(column))
    if not dated:
        numbers = read_times(column, reader) if is_duration(column) else reader.read(column)
        return Moments(numbers, numbers, "number")
    refuse_short_months(column)
    style: Style = "date"
    if _all_match(column, rf"{_PERIOD}|\d{{6}}"):
        style, cells = "quarter" if _all_match(column, _QUARTER) else "month", column.cells
        for pattern, date in _AS_DATES:
            cells = pc.replace_substring_regex(cells, pattern, date)
        column = replace(column, cells=cells)
    seconds, order = reader.read_dates(column, usual)
    zones, zone = stated_zones(column), reader.zone
    elapsed = on_training_clock(column, seconds, "offsets" if zone else zones, zone)
    if zone:
        wall = on_training_clock(column, seconds, "none", zone)
        elapsed = _with_second_passes(elapsed, wall, groups, zone) if zones == "none" else elapsed
    elif zones == "offsets":
        bare = replace(column, cells=pc.replace_substring_regex(column.cells, _ZONE, r"\1"))
        wall, _ = reader.read_dates(bare, order)
    else:
        wall = elapsed
    return Moments(elapsed, wall, style, order, zone, zones != "none")


def days_of(wall: Floats) -> NDArray[np.datetime64]:
    return (wall // DAY).astype(np.int64).astype("M8[D]")


def _all_match(column: Column, pattern: str) -> bool:
    present = has_value(column)
    return bool(present.any() and column.matches(pattern)[present].all())


def _with_second_passes(elapsed: Floats, wall: Floats, groups: Indices, zone: str) -> Floats:
    """Tell apart the two passes of the hour that ends daylight saving, by the file's order."""
    by_group = np.argsort(groups, kind="stable")
    signs = np.sign(np.diff(wall[by_group])[np.diff(groups[by_group]) == 0])
    if not signs.any() or abs(direction := signs[signs != 0].mean()) < _MOSTLY:
        return elapsed
    order = np.lexsort((np.arange(len(wall)) * np.sign(direction), wall, groups))
    again = order[1:][(np.diff(wall[order]) == 0) & (np.diff(groups[order]) == 0)]
    elapsed = elapsed.copy()
    elapsed[again] = wall[again] - offsets_on_the_wall(wall[again], zone, "latest")
    return elapsed
