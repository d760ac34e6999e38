"""Finds a table's separator and header from its first lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from trainer.data.formats.tables.header import has_header
from trainer.data.formats.tables.table_file import TableFile
from trainer.data.spelling import name_key

# In order of preference: a comma is the likeliest to be part of a value.
_SEPARATORS = "\t;|,"
SAMPLE_LINES = 100
_SAMPLE_BYTES = 2**22


@dataclass(frozen=True)
class DelimitedLayout:
    """How a CSV or TSV file is laid out."""

    separator: str
    names: list[str]
    width: int
    """Cells in a row. More than the names if the rows alone end with a separator."""
    header_line: int
    last_header_line: int
    """Without a header, the line above the first row."""
    has_title: bool


@dataclass(frozen=True)
class _Record:
    cells: list[str]
    first_line: int
    last_line: int


def find_layout(data: bytes, file: TableFile) -> DelimitedLayout:
    """Find the separator and the header. A name that `file` expects tells it from a title."""
    sample = data[: data.rfind(b"\n", 0, _SAMPLE_BYTES) + 1]
    if not sample:
        limit = f"{_SAMPLE_BYTES:,} bytes, the limit for a header"
        raise file.refuse(f"has a first line of more than {limit}.")
    lines = [line.decode() for line in islice(io.BytesIO(sample), SAMPLE_LINES)]
    separators = _SEPARATORS
    if declared := re.fullmatch(r'"?sep=([\t -~])"?\n', lines[0]):  # Excel's convention
        separators, lines[0] = declared[1], "\n"
    keys, quotes = file.expected_keys, file.options.quotes is not False
    samples = {separator: _records(lines, separator, quotes) for separator in separators}
    separator = max(samples, key=lambda candidate: _fit(samples[candidate], keys))
    records = samples[separator]
    if not records:
        raise file.refuse("is empty.")
    at = _header_index(records, keys, file.options.header is not False)
    header, body = records[at], records[at + 1 :]
    names, width = header.cells, _usual_width(body or [header])
    if any(names[width:]) or any(any(row.cells[len(names) :]) for row in body):
        width = len(names)  # not a mere trailing separator: the rows that differ are ragged
    file.check_size(columns=width)
    line, rows = header.first_line, [row.cells for row in body]
    if not has_header(names, rows, file, f"line {line}"):
        return DelimitedLayout(separator, [""] * width, width, line, line - 1, at > 0)
    return DelimitedLayout(separator, names[:width], width, line, header.last_line, at > 0)


def find_header(rows: list[list[str]], file: TableFile) -> int | None:
    """The header's place among rows that are split already. None if they are blank."""
    filled = sorted({at for row in rows for at, cell in enumerate(row) if cell})
    records = [
        _Record([row[at] if at < len(row) else "" for at in filled], line, line)
        for line, row in enumerate(rows)
        if any(row)
    ]
    if not records:
        return None
    headed = file.options.header is not False
    return records[_header_index(records, file.expected_keys, headed)].first_line


def _records(lines: list[str], separator: str, quotes: bool) -> list[_Record]:
    mark = '"' if quotes else None
    reader = csv.reader(lines, delimiter=separator, quotechar=mark, skipinitialspace=True)
    records, done = [], 0
    with suppress(csv.Error):  # a very long cell ends the sample
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                records.append(_Record(cells, done + 1, reader.line_num))
            done = reader.line_num
    return records


def _usual_width(records: Iterable[_Record]) -> int:
    widths = Counter(len(record.cells) for record in records)
    return max(widths, key=lambda width: (widths[width], width))


def _fit(records: list[_Record], keys: set[str]) -> tuple[bool, int]:
    """Whether a separator brings out an expected name, and how many rows it splits alike."""
    split = [record for record in records if len(record.cells) > 1]
    if not split:
        return False, 0
    width = _usual_width(split)
    named = _names_any(records[_header_index(records, keys)], keys)
    return named, sum(len(record.cells) == width for record in split)


def _names_any(record: _Record, keys: set[str]) -> bool:
    return any(name_key(cell) in keys for cell in record.cells)


def _header_index(records: list[_Record], keys: set[str], headed: bool = True) -> int:
    """Find the header among the records, or the first row of a table that is not `headed`."""
    width = _usual_width(records)
    if not headed:
        return next(at for at, row in enumerate(records) if len(row.cells) >= width)
    # No title fills a whole row, so the header is the first such row or lies above it.
    full = (at for at, row in enumerate(records) if len(row.cells) == width and all(row.cells))

    def likeness(at: int) -> tuple[bool, bool, bool]:
        cells = records[at].cells
        return _names_any(records[at], keys), sum(map(bool, cells)) > width / 2, len(cells) == width

    return max(range(next(full, min(len(records) - 1, 10)) + 1), key=likeness)
