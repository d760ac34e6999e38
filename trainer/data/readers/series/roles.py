"""Tells which columns of a table hold the time, the series' names, and their values."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow.compute as pc

from trainer.data.cells import Column, Indices, Table
from trainer.data.columns.series import SeriesFeatures
from trainer.data.examples import TableExamples
from trainer.data.parsing.moments import holds_dates, refuse_short_months
from trainer.data.parsing.numbers import has_value
from trainer.errors import Problems, did_you_mean, refuse
from trainer.schema.data import SeriesSpec
from trainer.wording import listing, quoted

_ROW_NUMBERS = re.compile(r"(?i)unnamed.*|column_1|index|id|row|no\.?")
_TIME_OF_DAY = r"(?i)\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?"
_PART_OF_TIME = re.compile(r"(?i)year|quarter|month|week|day|hour|hr|minute")


@dataclass(frozen=True)
class Roles:
    """The columns that are read."""

    time: Column
    groups: list[Column]
    values: list[Column]
    time_of_day: str | None = None
    """The column that `time` has been joined with, if the table has dates and hours apart."""


def listed(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


def choose_roles(examples: TableExamples, spec: SeriesSpec, notices: list[str]) -> Roles:
    """Take the columns that the config names, and infer the others."""
    table, problems, taken = examples.table, Problems(), dict[str, str]()
    named: dict[str, list[Column]] = {key: [] for key in ("time", "group", "label", "ignore")}
    for role, columns in named.items():
        for name in listed(getattr(spec, role)):
            with problems.collect():
                columns.append(column := table.named(name, key := f"data.{role}"))
                if column.name in taken:
                    raise refuse(key, f"{quoted(name)} is in {taken[column.name]} already.")
                taken[column.name] = key
    problems.raise_if_any()
    free = [column for column in table.columns.values() if column.name not in taken]
    time = named["time"][0] if named["time"] else _only_dates(table, free)
    free = [column for column in free if column is not time and has_value(column).any()]
    numeric = {column.name for column in free if _holds_numbers(column, examples)}
    texts = [column for column in free if column.name not in numeric and not holds_dates(column)]
    if hours := _time_of_day(time, named["group"], texts):
        notices.append(f"A row's time is its {quoted(time.name)} and its {quoted(hours.name)}.")
        time, texts = _joined(time, hours), [column for column in texts if column is not hours]
    if not (groups := named["group"]) and (groups := _names_of_series(time, texts)):
        names = listing([column.name for column in groups])
        if advice := how_to_join(time, [column.name for column in groups]):
            way_out = f"If each value of {names} is a series of its own, name that in data.group."
            raise refuse("data.time", f"Moments repeat. {advice}\n{way_out}")
        notices.append(f"Moments repeat, so each value of {names} is a series (data.group).")
    values = named["label"] or [c for c in free if c.name in numeric and not _numbers_rows(c)]
    if not values:
        raise refuse("data.label", f"{table.path.name} has no column of numbers to forecast.")
    return Roles(time, groups, values, hours.name if hours else None)


def find_roles(table: Table, features: SeriesFeatures) -> Roles:
    """Find a trained model's columns in a later file. It may lack some of the series."""
    found = {name: table.find(name) for name in features.names}
    # A column `x` must not pass for an absent `X`.
    known = {*features.names, *features.unused}
    found = {n: c for n, c in found.items() if c and (c.name == n or c.name not in known)}
    values = [name for name in features.columns if name in found]
    needed = [*features.keys, *(() if values else features.columns)]
    if absent := [name for name in needed if name not in found]:
        raise refuse(
            str(table.path),
            f"The model needs columns that it lacks: {listing(absent)}."
            f"{did_you_mean(absent[0], set(table.columns) - known)}"
            f"\nIts columns: {listing(list(table.columns), most=30)}",
        )
    columns = {name: column for name, column in found.items() if column}
    time, hours = columns[features.time], features.time_of_day
    return Roles(
        _joined(time, columns[hours]) if hours else time,
        [columns[name] for name in features.groups],
        [columns[name] for name in values],
        hours,
    )


def how_to_join(time: Column, names: Sequence[str]) -> str:
    """Advise on the columns among `names` that are called `month` or `hour`, if there are any."""
    if not (parts := list(filter(_PART_OF_TIME.fullmatch, names))):
        return ""
    return (
        f"If the time goes on in {listing(parts)}, join that with {quoted(time.name)} in one "
        "column, as in 2024-03 or 2024-03-01 14:00."
    )


def number_groups(columns: Sequence[Column], rows: int) -> Indices:
    """Number the rows by their cells, in an order that does not depend on that of the rows."""
    numbers = np.zeros(rows, np.int64)
    for column in columns:
        ranks = np.asarray(pc.rank(column.cells, tiebreaker="dense"), np.int64)
        numbers = np.unique(numbers * (rows + 1) + ranks, return_inverse=True)[1]
    return numbers


def likely_names(table: Table, roles: Roles) -> list[str]:
    """The columns that would be a good `data.group`, for a table whose moments repeat."""
    moments = _distinct([roles.time, *roles.groups])
    others = (c for c in table.columns.values() if all(c is not g for g in roles.groups))
    # A name comes with many moments, and adds far fewer values than a measurement does.
    few = [c for c in others if c is not roles.time and 1 < _distinct([c]) <= len(table) / 4]
    few.sort(key=lambda column: _distinct([column]))
    for count in range(1, min(len(few), 3) + 1):
        names = [*roles.groups, *few[:count]]
        if moments < _distinct([roles.time, *names]) == len(table):
            return [column.name for column in names]
    return []


def _only_dates(table: Table, columns: list[Column]) -> Column:
    if len(dates := list(filter(holds_dates, columns))) == 1:
        return dates[0]
    if not dates:
        for column in columns:
            refuse_short_months(column)
    names = listing([column.name for column in dates or table.columns.values()], most=30)
    reason = f"{table.path.name} has {'dates in' if dates else 'no dates among'}: {names}"
    raise refuse("data.time", f"Name the column that says when. {reason}")


def _distinct(columns: Sequence[Column]) -> int:
    return int(number_groups(columns, len(columns[0].lines)).max()) + 1


def _time_of_day(time: Column, groups: list[Column], texts: list[Column]) -> Column | None:
    """The column of hours and minutes, if it alone tells the rows of one date apart."""
    clocks = [column for column in texts if column.matches(_TIME_OF_DAY)[column.present()].all()]
    if not clocks or not holds_dates(time) or _bare_dates(time).holds(":"):
        return None
    others = (column for column in texts if all(column is not each for each in clocks))
    known = [time, *(groups or (c for c in others if _distinct([c]) <= len(c.lines) / 2))]
    return next((each for each in clocks if _distinct([*known, each]) > _distinct(known)), None)


def _bare_dates(dates: Column) -> Column:
    """A frame or a workbook may give a date as its midnight."""
    cells = pc.replace_substring_regex(dates.cells, r"[ T]00:00:00(?:\.0+)?$", "")
    return replace(dates, cells=cells, values=None)


def _joined(dates: Column, hours: Column) -> Column:
    for column in (dates, hours):
        column.require(~column.present(), np.arange(len(column.lines)), "data.time")
    dates = _bare_dates(dates)
    return replace(dates, cells=pc.binary_join_element_wise(dates.cells, hours.cells, " "))


def _names_of_series(time: Column, texts: list[Column]) -> list[Column]:
    """The fewest columns of text under which nearly every row has a moment of its own."""
    rows = len(time.lines)
    texts = [column for column in texts if _distinct([column]) <= rows / 2]
    most = _distinct([time, *texts])
    # A few repeats are faults, or the end of daylight saving, and no second series.
    if most < 0.9 * rows or _distinct([time]) > 0.9 * most:
        return []
    for column in reversed(texts):
        if _distinct([time, *(rest := [each for each in texts if each is not column])]) == most:
            texts = rest
    return texts


def _holds_numbers(column: Column, examples: TableExamples) -> bool:
    """Figures such as `12.5-` count too, so that they are refused and not passed over."""
    figures = column.sample().matches(r"\d+(?:[.,]\d+)*-")
    return examples.reader.is_numeric(column) or bool(figures.any())


def _numbers_rows(column: Column) -> bool:
    if not (_ROW_NUMBERS.fullmatch(column.name) and column.matches(r"\d+").all()):
        return False
    return _distinct([column]) == len(column.lines)
