"""Reads CSV and its relatives into a `Table` of text."""

import io
import re
from collections.abc import Collection
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from trainer.data.table.cells import Indices, Table, check_size
from trainer.data.table.decode import refuse_at
from trainer.data.table.formats.assembly import Header, assemble
from trainer.data.table.layout import Layout, find_layout
from trainer.errors import Problems, refuse
from trainer.wording import counted, quoted

_RAGGED_ROWS_NAMED = 5
_BLOCK_BYTES = 2**22
_CODE_FENCE = "```"
_QUOTED = rb'"(?:[^"]++|"")*+"'


def read_delimited(
    data: bytes, path: Path, key: str, expected: Collection[str], notices: list[str]
) -> Table:
    layout = find_layout(data, expected)
    if layout is None:
        raise refuse(key, f"{path} is empty.")
    check_size(0, layout.width, path, key)
    if layout.has_title:
        notices.append(
            f"{path.name}: line {layout.header_line} is the header; the text above it was skipped."
        )
    start = sum(map(len, islice(io.BytesIO(data), layout.last_header_line)))
    has_quotes = data.find(b'"', start) >= 0
    if has_quotes:
        data = _with_sound_quotes(data, start, layout.separator, path)
    commas_in_cells = has_quotes if layout.separator == "," else data.find(b",", start) >= 0

    problems = Problems()
    try:
        cells, lines = _parse(data, start, _BLOCK_BYTES, layout, path, problems)
    except pa.ArrowInvalid:  # a row is longer than a block
        cells, lines = _parse(data, start, len(data), layout, path, problems)
    header = Header(path, layout.names, line=layout.header_line)
    columns, lines = assemble(header, cells, lines, problems, notices)
    problems.raise_if_any()
    return Table(path, columns, lines, layout.separator, commas_in_cells)


def _with_sound_quotes(data: bytes, start: int, separator: str, path: Path) -> bytes:
    """Arrow takes a quote after a space as text, and lets an open one swallow the rows below."""
    ends = re.escape(separator).encode() + rb"\n"
    sound = re.compile(rb'(?:(?:%b|(?! *")[^%b]*+)[%b])*+' % (_QUOTED, ends, ends))
    if sound.fullmatch(data, start):
        return data
    padded = rb"(?<=[%b]) *+(%b) *+(?=[%b])" % (ends, _QUOTED, ends)
    data = data[: start - 1] + re.sub(padded, rb"\1", data[start - 1 :])
    if (read := sound.match(data, start)) and read.end() < len(data):
        reason = (
            "A cell opens with a quote, and does not end with one. "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        )
        raise refuse_at(path, data, read.end(), reason)
    return data


def _parse(
    data: bytes, start: int, block_size: int, layout: Layout, path: Path, problems: Problems
) -> tuple[list[pa.ChunkedArray], Indices]:
    """The cells after offset `start` by column, and the line of each row."""
    skipped: list[csv.InvalidRow] = []
    ragged: list[csv.InvalidRow] = []

    def on_other_width(row: csv.InvalidRow) -> str:
        if len(ragged) < _RAGGED_ROWS_NAMED:
            skipped.append(row)
            if row.text.replace(layout.separator, "").strip() not in ("", _CODE_FENCE):
                ragged.append(row)
        return "skip"

    names = [str(at) for at in range(layout.width)]
    parsed = csv.read_csv(
        # From the header's line end: an empty first row keeps Arrow from refusing an empty body.
        pa.BufferReader(pa.py_buffer(data)[start - 1 :]),
        # On one thread, rows are numbered.
        csv.ReadOptions(column_names=names, use_threads=False, block_size=block_size),
        csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_other_width,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    cells = parsed.columns

    spans = np.ones(len(parsed) + len(skipped), dtype=np.int64)  # the lines of each record
    kept = np.delete(np.arange(len(spans)), [row.number - 1 for row in skipped])
    if data.count(b"\n", start - 1) > len(spans):
        spans[kept] += sum(pc.count_substring(column, "\n").to_numpy() for column in cells)
        for row in skipped:
            spans[row.number - 1] += row.text.count("\n")
    lines = np.cumsum(spans) - spans + layout.last_header_line
    for row in ragged:
        problems.add(f"{path}, line {lines[row.number - 1]}", _why_ragged(row, layout))
    return cells, lines[kept]


def _why_ragged(row: csv.InvalidRow, layout: Layout) -> str:
    if row.actual_columns > layout.width:
        way_out = f"Name every column, and put cells that hold {quoted(layout.separator)} in quotes"
    else:
        way_out = "Complete the row or remove it; a missing value still needs its separator"
    cells = counted(row.actual_columns, "cell")
    header = len(layout.names)
    return f"The row has {cells}, and the header has {header}: {quoted(row.text)}\n{way_out}."
