"""A table as text: named columns of cells that know their place in the file."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.spelling import counted, listing, name_key, quoted
from trainer.errors import InputError, Problem, did_you_mean, refuse

Floats = NDArray[np.float64]
Indices = NDArray[np.int64]
Mask = NDArray[np.bool_]

MISSING = ("", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N")
_CELLS_NAMED = 3


@dataclass(frozen=True)
class Column:
    path: Path
    name: str
    cells: pa.StringArray
    """Without the spaces around them."""
    lines: Indices

    def text(self, row: int) -> str:
        return str(self.cells[row].as_py())

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}, column {quoted(self.name)}"

    def matches(self, pattern: str) -> Mask:
        return as_mask(pc.match_substring_regex(self.cells, f"^(?:{pattern})$"))

    def refuse(self, bad: Mask, reason: str) -> InputError:
        """Names the first few of the `bad` cells. `reason` goes on from a cell's text."""
        first, *others = np.flatnonzero(bad).tolist()
        message = f"{quoted(self.text(first))} {reason}"
        if others:
            some = (f"{quoted(self.text(r))} (line {self.lines[r]})" for r in others[:_CELLS_NAMED])
            message += f"\n{counted(len(others), 'more cell')} like it: {', '.join(some)}"
        return InputError(Problem(self.place(first), message))


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, Column]
    lines: Indices
    separator: str
    commas_in_cells: bool
    """False if no cell can hold a comma, which spares the search for decimal commas."""

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str) -> Column | None:
        """The column that had this name in another file, in any letter case and word spacing."""
        if name in self.columns:
            return self.columns[name]
        key = name_key(name)
        alike = [column for column in self.columns.values() if name_key(column.name) == key]
        return alike[0] if len(alike) == 1 else None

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


def as_mask(flags: pa.BooleanArray) -> Mask:
    return np.asarray(flags.to_numpy(zero_copy_only=False), dtype=np.bool_)
