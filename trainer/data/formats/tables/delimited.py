"""Reads CSV and its relatives into a `Table` of text."""

import io
import re
from dataclasses import replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from trainer.data.cells import Indices, Table
from trainer.data.formats.tables import table_file
from trainer.data.formats.tables.assembly import TableHeader, assemble
from trainer.data.formats.tables.layout import DelimitedLayout, find_layout
from trainer.data.formats.tables.quotes import QUOTED, settle_quotes
from trainer.data.formats.tables.table_file import TableFile
from trainer.errors import Problems
from trainer.wording import counted, quoted

MAX_BLANK_LINES = 2**20
"""Of those that hold spaces, or too few separators: each one costs a call."""

_RAGGED_ROWS_NAMED = 5
_CODE_FENCE = "```"


def read_delimited(data: bytes, file: TableFile) -> Table:
    file.check_lines(data)
    layout = find_layout(data, file)
    if layout.has_title:
        file.notices.append(
            f"{file.path.name}: the table begins on line {layout.header_line}; "
            "the text above it was skipped."
        )
    start = sum(map(len, islice(io.BytesIO(data), layout.last_header_line)))
    separator, header_line = layout.separator.encode(), data[:start].rstrip().rpartition(b"\n")[2]
    if separator + b" " in header_line or b" " + separator in header_line:
        file = replace(file, verbatim=False)  # the spaces around its cells are padding
    if not start:
        data, start = b"\n" + data, 1
    file.check_size(_most_rows(data, start, layout), layout.width, len(data) - start)
    data, quoting = settle_quotes(data, start, layout, file)
    commas_in_cells = quoting if layout.separator == "," else data.find(b",", start) >= 0

    cells, lines = _parse(data, start, quoting, layout, file)
    problems = Problems()
    header = TableHeader(file.path, layout.names, line=layout.header_line)
    columns, lines = assemble(header, cells, lines, problems, file)
    problems.raise_if_any()
    return Table(file.path, columns, lines, layout.separator, commas_in_cells)


def _most_rows(data: bytes, start: int, layout: DelimitedLayout) -> int:
    """The lines, or fewer where the separators show that cells hold line ends."""
    lines = data.count(b"\n", start)
    if layout.width == 1 or data.find(b'"', start) < 0:
        return lines
    filled = data.count(layout.separator.encode(), start) // (layout.width - 1)
    return min(lines, filled + 2 * data.count(b"\n\n", start))


def _parse(
    data: bytes, start: int, quoting: bool, layout: DelimitedLayout, file: TableFile
) -> tuple[list[pa.ChunkedArray], Indices]:
    """The cells after offset `start` by column, and the line of each row."""
    blank: list[int] = []
    ragged: list[csv.InvalidRow] = []

    def on_other_width(row: csv.InvalidRow) -> str:
        if row.text.replace(layout.separator, "").strip() in ("", _CODE_FENCE):
            blank.append(row.number - 1)
        else:
            ragged.append(row)
        enough = len(ragged) == _RAGGED_ROWS_NAMED or len(blank) > MAX_BLANK_LINES
        return "error" if enough else "skip"

    names = [str(at) for at in range(layout.width)]
    try:
        parsed = csv.read_csv(
            # From the header's line end: an empty first row keeps Arrow from refusing no rows.
            pa.BufferReader(pa.py_buffer(data)[start - 1 :]),
            # On one thread, rows are numbered. A row must fit in a block.
            csv.ReadOptions(
                column_names=names, use_threads=False, block_size=table_file.MAX_ROW_BYTES
            ),
            csv.ParseOptions(
                delimiter=layout.separator,
                quote_char='"' if quoting else False,
                newlines_in_values=quoting,
                ignore_empty_lines=False,
                invalid_row_handler=on_other_width,
            ),
            csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )
    except pa.ArrowInvalid:
        if len(blank) > MAX_BLANK_LINES:
            raise file.refuse(
                f"has more than {MAX_BLANK_LINES:,} blank lines, the limit."
            ) from None
        if not ragged:
            raise file.refuse_long_row(str(file.path)) from None
    problems = Problems()
    for row in ragged:
        line = layout.last_header_line + _lines_before(row, data, start - 1, quoting, layout)
        problems.add(f"{file.path}, line {line}", _why_ragged(row, layout))
    problems.raise_if_any()

    cells = parsed.columns
    spans = np.ones(len(parsed) + len(blank), dtype=np.int64)  # the lines of each record
    kept = np.delete(np.arange(len(spans)), blank)
    if quoting and data.count(b"\n", start - 1) > len(spans):
        spans[kept] += sum(pc.count_substring(column, "\n").to_numpy() for column in cells)
    return cells, (np.cumsum(spans) - spans + layout.last_header_line)[kept]


def _lines_before(
    row: csv.InvalidRow, data: bytes, start: int, quoting: bool, layout: DelimitedLayout
) -> int:
    records: int = row.number - 1
    if not quoting:
        return records
    separator = re.escape(layout.separator).encode()
    cell = rb"(?:%b|[^%b\n]*+)" % (QUOTED, separator)
    before = re.compile(rb"(?:%b(?:%b%b)*+\n){%d}+" % (cell, separator, cell, records))
    return data.count(b"\n", *found.span()) if (found := before.match(data, start)) else records


def _why_ragged(row: csv.InvalidRow, layout: DelimitedLayout) -> str:
    if row.actual_columns > layout.width:
        way_out = f"Name every column, and put cells that hold {quoted(layout.separator)} in quotes"
    else:
        way_out = "Complete the row or remove it; a missing value still needs its separator"
    cells = counted(row.actual_columns, "cell")
    header = len(layout.names)
    return f"The row has {cells}, and the header has {header}: {quoted(row.text)}\n{way_out}."
