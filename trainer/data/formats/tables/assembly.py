"""The last steps of reading, which are the same for every format."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Column, Floats, Indices, Table, as_mask
from trainer.data.formats.tables.table_file import TableFile
from trainer.errors import Problems
from trainer.wording import counted, quoted


@dataclass(frozen=True)
class TableHeader:
    """The names of a file's columns, and how they are stored."""

    path: Path
    names: Sequence[str]
    unit: str = "line"
    line: int | None = None
    typed: Collection[int] = ()
    """The positions of the columns that are stored as numbers."""
    ticks: Mapping[int, Floats] = field(default_factory=dict)
    """By position, each column's `Column.ticks`."""


def assemble(
    header: TableHeader,
    cells: list[pa.ChunkedArray],
    lines: Indices,
    problems: Problems,
    file: TableFile,
) -> tuple[dict[str, Column], Indices]:
    """Trim and name the columns, drop the empty rows, and return the lines of the others.

    `cells` is changed in place, a column at a time, so that no text is held twice.
    """
    filled = np.full(len(lines), file.keeps_empty_rows)
    for at in range(len(cells)):
        cells[at] = cells[at].fill_null("")
        trimmed = pc.utf8_trim_whitespace(cells[at])
        filled |= as_mask(pc.not_equal(trimmed, ""))
        cells[at] = cells[at] if file.verbatim else trimmed
        del trimmed
    # These shift the rows below, which matters to whoever pastes predictions beside them.
    if gaps := np.count_nonzero(~np.trim_zeros(filled)):
        skipped = counted(int(gaps), "empty row")
        file.notices.append(f"{header.path.name}: skipped {skipped} among the others.")
    keep = None if filled.all() else pa.array(filled)
    for at in range(len(cells)):
        cells[at] = (cells[at] if keep is None else cells[at].filter(keep)).combine_chunks()
        release_text(cells[at].nbytes)
    lines = lines[filled]
    header = replace(header, ticks={at: ticks[filled] for at, ticks in header.ticks.items()})
    return _name_columns(header, cells, lines, problems), lines


def assemble_table(
    header: TableHeader, cells: list[pa.ChunkedArray], lines: Indices, file: TableFile
) -> Table:
    """Make a `Table` of the cells of a format without ragged rows or separators."""
    problems = Problems()
    table = Table(header.path, *assemble(header, cells, lines, problems, file))
    problems.raise_if_any()
    return table


def release_text(size: int) -> None:
    """Have Arrow return freed memory, after a column of this many bytes was copied."""
    if size > 2**22:
        pa.default_memory_pool().release_unused()


def _name_columns(
    header: TableHeader, cells: list[pa.StringArray], lines: Indices, problems: Problems
) -> dict[str, Column]:
    columns = []
    for at, texts in enumerate(cells):
        named = at < len(header.names)
        name = unicodedata.normalize("NFC", header.names[at].strip()) if named else ""
        column = Column(
            header.path,
            name or f"column_{at + 1}",
            texts,
            lines,
            header.unit,
            typed=at in header.typed,
            ticks=header.ticks.get(at),
        )
        if not name and not (filled := column.matches("(?s).+")).any():
            continue
        if not named:
            problems.found += column.refuse(filled, "lies past the header's last column.").problems
        columns.append(column)
    place = f"{header.path}, {header.unit} {header.line}" if header.line else str(header.path)
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            problems.add(
                place, f"{count} columns are named {quoted(name)}. Give each its own name."
            )
    return {column.name: column for column in columns}
