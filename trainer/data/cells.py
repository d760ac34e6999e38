"""A table as text: named columns of cells that know their place in the file."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.spelling import name_key
from trainer.errors import InputError, Problem, Problems, did_you_mean, refuse
from trainer.wording import counted, listing, quoted

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
_CELLS_NAMED = 3
_SAMPLE_ROWS = 50_000
_MOST_MENTIONED = 5


@dataclass(frozen=True)
class TablePart:
    """One of the files that a table was joined from."""

    first_row: int
    path: Path
    unit: str


@dataclass(frozen=True)
class Column:
    """One column of a table, as text."""

    path: Path
    name: str
    cells: pa.StringArray
    """Without the spaces around them."""
    lines: Indices
    unit: str = "line"
    """What `lines` counts: a workbook or a Parquet file has rows."""
    parts: tuple[TablePart, ...] = ()
    typed: bool = False
    """The file stores numbers as numbers, so a point in one is a decimal point."""
    values: Floats | None = None
    """The numbers that the cells stand for, if they have been worked out."""
    ticks: Floats | None = None
    """Parquet's durations in their own unit, for a run that takes them as plain numbers."""

    def text(self, row: int) -> str:
        return str(self.cells[row].as_py())

    def where(self, row: int) -> str:
        """Name a row's place, such as `line 7` or `line 7 of part-2.csv`."""
        part = self._part(row)
        return f"{part.unit} {self.lines[row]}" + (f" of {part.path.name}" if self.parts else "")

    def row_place(self, row: int) -> str:
        part = self._part(row)
        return f"{part.path}, {part.unit} {self.lines[row]}"

    def place(self, row: int) -> str:
        return f"{self.row_place(row)}, column {quoted(self.name)}"

    def _part(self, row: int) -> TablePart:
        parts = self.parts or (TablePart(0, self.path, self.unit),)
        return parts[bisect_right(parts, row % len(self.lines), key=lambda p: p.first_row) - 1]

    def matches(self, pattern: str) -> Mask:
        return as_mask(pc.match_substring_regex(self.cells, f"^(?:{pattern})$"))

    def mostly_matches(self, pattern: str) -> bool:
        """Whether most of the cells that are not missing match, in a sample."""
        sample = self.sample()
        return bool(2 * sample.matches(pattern).sum() > sample.present().sum())

    def holds(self, text: str) -> bool:
        return bool(pc.any(pc.match_substring(self.cells, text)).as_py())

    def present(self) -> Mask:
        return ~are_missing(self.cells)

    def distinct(self) -> tuple[pa.StringArray, NDArray[np.int32]]:
        """The different texts in the order of their first rows, and which of them each row has."""
        encoded = self.cells.dictionary_encode()
        return encoded.dictionary, np.asarray(encoded.indices)

    def sample(self) -> "Column":
        """Enough of the filled cells, from all over a long column, to tell its kind."""
        return self if len(self.lines) <= _SAMPLE_ROWS else self._sample

    @cached_property
    def _sample(self) -> "Column":
        filled = np.flatnonzero(self.present())
        return self.take(evenly(filled, _SAMPLE_ROWS))

    def take(self, rows: Indices) -> "Column":
        """Some rows, which no longer know which part they are from."""
        values = None if self.values is None else self.values[rows]
        ticks = None if self.ticks is None else self.ticks[rows]
        cells, lines = self.cells.take(rows), self.lines[rows]
        return replace(self, cells=cells, lines=lines, parts=(), values=values, ticks=ticks)

    def refuse(self, bad: Mask, reason: str) -> InputError:
        """Make an error that names the first `bad` cells. `reason` follows a cell's text."""
        rows = np.flatnonzero(bad)
        first, *others = rows[: 1 + _CELLS_NAMED].tolist()
        message = f"{quoted(self.text(first))} {reason}"
        if others:
            some = (f"{quoted(self.text(row))} ({self.where(row)})" for row in others)
            message += f"\n{counted(len(rows) - 1, 'more cell')} like it: {', '.join(some)}"
        return InputError(Problem(self.place(first), message))

    def require(self, missing: Mask, rows: Indices, key: str) -> None:
        """Refuse cells among `rows` that are `missing`, as config `key` needs them all."""
        if missing[rows].any():
            used = np.isin(np.arange(len(missing)), rows)
            raise self.refuse(missing & used, f"is missing, and {key} needs a value in every row.")


@dataclass(frozen=True)
class Table:
    """The columns of one file, or of several that were joined."""

    path: Path
    columns: dict[str, Column]
    lines: Indices
    separator: str = ""
    commas_in_cells: bool = True
    """False if no cell can hold a comma, which spares the search for decimal commas."""

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def any_column(self) -> Column:
        """A column by which to name the places of rows."""
        return next(iter(self.columns.values()))

    def find(self, name: str) -> Column | None:
        """The column that had this name in another file, in any letter case and word spacing."""
        if name in self.columns:
            return self.columns[name]
        alike = self._by_key.get(name_key(name), [])
        return self.columns[alike[0]] if len(alike) == 1 else None

    @cached_property
    def _by_key(self) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in self.columns:
            by_key.setdefault(name_key(name), []).append(name)
        return by_key

    def named(self, name: str, key: str) -> Column:
        """The column that config `key` names. A name with capitals must match them."""
        column = self.find(name) if name in self.columns or name.islower() else None
        if column is None:
            raise refuse(
                key,
                f"{self.path.name} has no column {quoted(name)}.{did_you_mean(name, self.columns)}"
                f"\nIts columns: {listing(list(self.columns), most=30)}",
            )
        return column

    def with_missing(self, missing: list[str]) -> "Table":
        """Empty the cells that `data.missing` lists."""
        if not missing:
            return self
        texts = pa.array(missing_spellings(missing))
        columns = {
            name: replace(column, cells=pc.if_else(pc.is_in(column.cells, texts), "", column.cells))
            for name, column in self.columns.items()
        }
        return replace(self, columns=columns)


def evenly(rows: Indices, most: int) -> Indices:
    """Pick at most `most` of `rows`, in order. The stride is irrational, so it meets no period."""
    if len(rows) <= most:
        return rows
    steps = np.arange(most)
    jitter = steps * (5**0.5 - 1) / 2 % 1
    places: Indices = np.unique(((steps + jitter) * len(rows) / most).astype(np.int64))
    return rows.take(places)


def as_mask(flags: pa.BooleanArray) -> Mask:
    return np.asarray(flags.to_numpy(zero_copy_only=False), dtype=np.bool_)


def are_missing(texts: pa.Array) -> Mask:
    return as_mask(pc.is_in(texts, pa.array(MISSING)))


def missing_spellings(missing: list[str]) -> list[str]:
    """The cells that `data.missing` stands for: `-9999` covers `-9999.0`."""
    return [*missing, *(f"{text}.{'0' * n}" for text in missing for n in range(1, 7))]


def shortened(remarks: list[str]) -> list[str]:
    """The first few remarks, so that a wide table does not fill the screen."""
    if len(remarks) <= 2 * _MOST_MENTIONED:
        return remarks
    return [*remarks[:_MOST_MENTIONED], f"{len(remarks) - _MOST_MENTIONED:,} more such notices."]


def raise_shortened(problems: Problems, table: Table) -> None:
    """Raise the first few problems, if there are any, with a count of the rest."""
    if (more := len(problems.found) - 4 * _MOST_MENTIONED) > 1:
        del problems.found[-more:]
        problems.add(str(table.path), f"{more:,} more columns cannot be used as they are.")
    problems.raise_if_any()
