"""Reads a sheet of an xlsx workbook."""

import io
import re
import warnings
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa

from trainer.data.cells import Table
from trainer.data.formats.tables import table_file
from trainer.data.formats.tables.assembly import TableHeader, assemble_table
from trainer.data.formats.tables.header import has_header
from trainer.data.formats.tables.layout import SAMPLE_LINES, find_header
from trainer.data.formats.tables.table_file import TableFile
from trainer.data.spelling import name_key
from trainer.errors import InputError, did_you_mean, refuse
from trainer.wording import listing, quoted

MAX_UNPACKED_BYTES = 2**28
MAX_ROWS = 2**20
ZIP_MAGIC = b"PK\x03\x04"

_FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")
_MERGED = re.compile(rb"""mergeCell\s[^>]*?ref=["']([$A-Z\d]+\d:[$A-Z\d]+\d)""")
_CELL = re.compile(rb"<(?:\w+:)?c[ />]")
_WINDOW_BYTES = 2**22
_MEMORY_PER_TAG = 40
_CHECKED_EVERY = 256

Rows = list[list[str]]
Range = tuple[int, int, int, int]
"""The first column and row, and the last, counted from 1."""


def read_workbook(data: bytes, file: TableFile) -> Table:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other things not read
            rows, typed, merged = _read(data, file)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged file makes it raise
        reason = f"cannot be read as an xlsx workbook: {error}. Save the table as CSV."
        raise file.refuse(reason) from None
    merged = merged if file.rules.fill_merged_cells else []
    at = find_header(rows[:SAMPLE_LINES], file)
    if at is None:
        raise file.refuse("is empty.")
    if file.options.header is not False:
        # A header of two levels ends where its merged cells do.
        ends = (bottom - 1 for _, top, _, bottom in merged if top == at + 1)
        at = min(max(ends, default=at), len(rows) - 1)
    if any(map(any, rows[:at])):
        notice = f"the table begins in row {at + 1}; the text above it was skipped."
        file.notices.append(f"{file.path.name}: {notice}")
    _fill_merged(rows, merged, at, file)
    headed = has_header(rows[at], rows[at + 1 : at + SAMPLE_LINES], file, f"row {at + 1}")
    body = rows[at + headed :]
    names = rows[at] if headed else [""] * max(map(len, body))
    cells = [pa.chunked_array([texts], pa.string()) for texts in zip_longest(*body, fillvalue="")]
    cells += [pa.chunked_array([[""] * len(body)], pa.string())] * (len(names) - len(cells))
    header = TableHeader(file.path, names, "row", at + 1, typed)
    return assemble_table(header, cells, np.arange(len(body)) + at + headed + 1, file)


def _read(data: bytes, file: TableFile) -> tuple[Rows, set[int], list[Range]]:
    """The sheet's rows as text, the columns with fractions stored as numbers, and merged cells."""
    from openpyxl import load_workbook  # slow to import
    from openpyxl.utils import range_boundaries

    archive = ZipFile(io.BytesIO(data))
    _check_archive(archive, file)
    book = load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheet = _choose_sheet(book.worksheets, file)
    if len(book.worksheets) > 1 and sheet.title != file.options.sheet:
        file.notices.append(f"{file.path.name}: read the sheet {quoted(sheet.title)}.")

    rows, typed, width, size = [], set(), 0, 0
    for values in _rows(sheet):
        rows.append(_texts(values))
        if float in map(type, values):
            typed |= {at for at, value in enumerate(values) if isinstance(value, float)}
        width, size = max(width, len(rows[-1])), size + sum(map(len, rows[-1]))
        if len(rows) > MAX_ROWS:
            raise file.refuse(f"has more than {MAX_ROWS:,} rows, the limit for a sheet.")
        if len(rows) % _CHECKED_EVERY == 0:
            file.check_size(len(rows), width, size)
    file.check_size(len(rows), width, size)
    xml = archive.read(sheet._worksheet_path)  # a sheet that is only read lists no merged cells
    if _FORMULA.search(xml):
        formulas = load_workbook(io.BytesIO(data), read_only=True)[sheet.title]
        _refuse_uncomputed(sheet, formulas, file.path)
    return rows, typed, [range_boundaries(cells.decode()) for cells in _MERGED.findall(xml)]


def _check_archive(archive: ZipFile, file: TableFile) -> None:
    """Refuse an oversized workbook by its XML, before openpyxl makes an object of each tag."""
    if "[Content_Types].xml" not in archive.namelist():
        raise file.refuse("is a zip archive, and no xlsx workbook. Unpack or convert it.")
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        limit = f"{MAX_UNPACKED_BYTES:,} bytes, the limit for a workbook"
        raise file.refuse(f"unpacks to more than {limit}. Save the table as CSV.")
    tags = 0
    for name in (name for name in archive.namelist() if name.endswith(".xml")):
        with archive.open(name) as member:
            while window := member.read(_WINDOW_BYTES):
                tags += window.count(b"<")
                if "worksheets/" in name:
                    longest_row = max(window.split(b"row"), key=len)
                    if len(_CELL.findall(longest_row)) > 2 * table_file.MAX_COLUMNS:
                        limit = f"{table_file.MAX_COLUMNS:,} columns, the limit"
                        raise file.refuse(f"has more than {limit}.")
    file.check_memory(_MEMORY_PER_TAG * tags)


def _fill_merged(rows: Rows, merged: list[Range], header: int, file: TableFile) -> None:
    """Gives a merged cell's value to each of the cells that it covers."""
    width = max(map(len, rows))
    margin = next((at for at, name in enumerate(rows[header]) if name), 0)
    size = 0
    for left, top, right, bottom in merged:
        if top > len(rows) or left > len(rows[top - 1]) or bottom <= header:
            continue
        if left <= margin + 1 and right >= width:
            continue  # a heading or a note across the whole table
        text, covered = rows[top - 1][left - 1], rows[top - 1 : bottom]
        right = left if top <= header + 1 else min(right, width)  # a name is for one column
        size += len(covered) * (right - left + 1) * (len(text) + 1)
        file.check_bytes(size)
        for row in covered:
            row += [""] * (right - len(row))
            row[left - 1 : right] = [text] * (right - left + 1)
    file.check_size(len(rows), width, size)


def _choose_sheet(sheets: list[Any], file: TableFile) -> Any:
    by_title, wanted, name = {s.title: s for s in sheets}, file.options.sheet, file.path.name
    if wanted in by_title:
        return by_title[wanted]
    if wanted and file.key == "data.path":  # later files need not have the training file's sheets
        hint = f"{did_you_mean(wanted, by_title)}\nIts sheets: {listing(list(by_title))}"
        raise refuse("data.sheet", f"{name} has no sheet {quoted(wanted)}.{hint}")
    fits = {}
    for sheet in sheets:
        rows = [_texts(values) for values in islice(_rows(sheet), SAMPLE_LINES)]
        if sheet.sheet_state == "visible" and (at := find_header(rows, file)) is not None:
            fits[sheet.title] = len(file.expected_keys & set(map(name_key, rows[at])))
    best = [title for title, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        reason = f"{name} has several sheets that could be the table: {listing(best)}."
        raise refuse("data.sheet", f"{reason} Name one.")
    return by_title[best[0]] if best else sheets[0]


def _rows(sheet: Any, values_only: bool = True) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
    yield from sheet.iter_rows(values_only=values_only)


def _texts(values: tuple[Any, ...]) -> list[str]:
    texts = ["" if value is None else _text(value) for value in values]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return str(value).lower() if isinstance(value, bool) else str(value).strip()


def _refuse_uncomputed(results: Any, formulas: Any, path: Path) -> None:
    """Refuse a formula with no saved result, which would pass for a missing value."""
    for row in zip(_rows(results, False), _rows(formulas, False), strict=True):
        for result, cell in zip(*row, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                reason = "This formula has no saved result. Open the workbook and save it again."
                raise refuse(f"{path}, cell {cell.coordinate}", reason)
