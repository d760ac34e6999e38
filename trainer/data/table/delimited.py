"""Reads CSV and its relatives into a `Table` of text."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from trainer.data.spelling import counted, quoted
from trainer.data.table.cells import Column, Indices, Table, as_mask, check_width
from trainer.data.table.decode import read_utf8, refuse_at
from trainer.data.table.false_rows import refuse_false_rows
from trainer.data.table.layout import Layout, find_layout
from trainer.errors import Problems, refuse

_RAGGED_ROWS_NAMED = 5
_CODE_FENCE = "```"
_QUOTED = rb'"(?:[^"]++|"")*+"'


def read_table(path: Path, key: str, expected: Collection[str], notices: list[str]) -> Table:
    """The non-empty rows of the file that config `key` names.

    `expected` are column names, which help to find the header.
    """
    data = read_utf8(path, key, notices)
    layout = find_layout(data, expected)
    if layout is None:
        raise refuse(key, f"{path} is empty.")
    check_width(layout.width, path, key)
    if layout.has_title:
        notices.append(
            f"{path.name}: line {layout.header_line} is the header; the text above it was skipped."
        )
    # Blank lines stand in for the header, so that offsets still tell the line.
    body = b"\n" * layout.last_header_line + data.split(b"\n", layout.last_header_line)[-1]
    has_quotes = b'"' in body
    if has_quotes:
        body = _with_sound_quotes(body, layout.separator, path)

    problems = Problems()
    cells, lines = _parse(body, layout, path, problems, notices)
    columns = _name_columns(cells, lines, layout, path, problems)
    problems.raise_if_any()
    if not len(lines):
        raise refuse(key, f"{path} has a header and no rows: the table is empty.")
    commas_in_cells = has_quotes if layout.separator == "," else b"," in body
    table = Table(path, columns, lines, layout.separator, commas_in_cells)
    refuse_false_rows(table)
    return table


def _with_sound_quotes(body: bytes, separator: str, path: Path) -> bytes:
    """Arrow takes a quote after a space as text, and lets an open one swallow the rows below."""
    ends = re.escape(separator).encode() + rb"\n"
    sound = re.compile(rb'(?:(?:%b|(?! *")[^%b]*+)[%b])*+' % (_QUOTED, ends, ends))
    if sound.fullmatch(body):
        return body
    body = re.sub(rb"(?<=[%b]) *+(%b) *+(?=[%b])" % (ends, _QUOTED, ends), rb"\1", body)
    if (start := sound.match(body)) and start.end() < len(body):
        reason = (
            "A cell opens with a quote, and does not end with one. "
            'Put the whole cell in quotes, and write a quote inside it as "".'
        )
        raise refuse_at(path, body, start.end(), reason)
    return body


def _parse(
    body: bytes, layout: Layout, path: Path, problems: Problems, notices: list[str]
) -> tuple[list[pa.StringArray], Indices]:
    """Trimmed cells by column, and the line of each row."""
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
        pa.BufferReader(body),
        # On one thread, rows are numbered. In one block, each column is one array.
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(body) + 1),
        csv.ParseOptions(
            delimiter=layout.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_other_width,
        ),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    cells = [column.combine_chunks() for column in parsed.columns]

    spans = np.ones(len(parsed) + len(skipped), dtype=np.int64)  # the lines of each record
    kept = np.delete(np.arange(len(spans)), [row.number - 1 for row in skipped])
    if body.count(b"\n") > len(spans):
        spans[kept] += sum(pc.count_substring(column, "\n").to_numpy() for column in cells)
        for row in skipped:
            spans[row.number - 1] += row.text.count("\n")
    lines = np.cumsum(spans) - spans + 1
    for row in ragged:
        problems.add(f"{path}, line {lines[row.number - 1]}", _why_ragged(row, layout))

    cells = [pc.utf8_trim_whitespace(column) for column in cells]
    filled = np.zeros(len(parsed), dtype=np.bool_)
    for column in cells:
        filled |= as_mask(pc.not_equal(column, ""))
    # These shift the rows below, which matters to whoever pastes predictions beside them.
    if gaps := np.count_nonzero(~np.trim_zeros(filled)):
        notices.append(f"{path.name}: skipped {counted(int(gaps), 'empty row')} among the others.")
    keep = pa.array(filled)
    return [column.filter(keep) for column in cells], lines[kept][filled]


def _why_ragged(row: csv.InvalidRow, layout: Layout) -> str:
    if row.actual_columns > layout.width:
        way_out = f"Name every column, and put cells that hold {quoted(layout.separator)} in quotes"
    else:
        way_out = "Complete the row or remove it; a missing value still needs its separator"
    cells = counted(row.actual_columns, "cell")
    header = len(layout.names)
    return f"The row has {cells}, and the header has {header}: {quoted(row.text)}\n{way_out}."


def _name_columns(
    cells: list[pa.StringArray], lines: Indices, layout: Layout, path: Path, problems: Problems
) -> dict[str, Column]:
    columns = []
    for at, texts in enumerate(cells):
        name = unicodedata.normalize("NFC", layout.names[at]) if at < len(layout.names) else ""
        column = Column(path, name or f"column_{at + 1}", texts, lines)
        if not name and not (filled := column.matches("(?s).+")).any():
            continue
        if at >= len(layout.names):
            problems.found += column.refuse(filled, "lies past the header's last column.").problems
        columns.append(column)
    for name, count in Counter(column.name for column in columns).items():
        if count > 1:
            problems.add(
                f"{path}, line {layout.header_line}",
                f"{count} columns are named {quoted(name)}. Give each its own name.",
            )
    return {column.name: column for column in columns}
