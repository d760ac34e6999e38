"""Reads a sheet of an xlsx workbook."""

import io
import re
import warnings
from collections.abc import Collection, Iterator
from datetime import datetime, time
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
import pyarrow as pa

from trainer.data.spelling import name_key
from trainer.data.table.cells import Table, check_size
from trainer.data.table.formats.assembly import Header, assemble
from trainer.data.table.layout import SAMPLE_LINES, find_header
from trainer.errors import InputError, Problems, did_you_mean, refuse
from trainer.wording import listing, quoted

MAX_UNPACKED_BYTES = 2**28

_FORMULA = re.compile(rb"<(?:\w+:)?f[ >]")


def read_workbook(
    data: bytes,
    path: Path,
    key: str,
    expected: Collection[str],
    sheet: str | None,
    notices: list[str],
) -> Table:
    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and other things not read
            rows, typed = _read(data, path, key, expected, sheet, notices)
    except InputError:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged file makes it raise
        reason = f"{path} cannot be read as an xlsx workbook: {error}. Save the table as CSV."
        raise refuse(key, reason) from None
    at = find_header(rows[:SAMPLE_LINES], expected)
    if at is None:
        raise refuse(key, f"{path} is empty.")
    if any(map(any, rows[:at])):
        notices.append(f"{path.name}: row {at + 1} is the header; the text above it was skipped.")
    body = rows[at + 1 :]
    cells = [pa.chunked_array([texts], pa.string()) for texts in zip_longest(*body, fillvalue="")]
    cells += [pa.chunked_array([[""] * len(body)], pa.string())] * (len(rows[at]) - len(cells))
    header = Header(path, rows[at], "row", at + 1, typed)
    problems = Problems()
    table = Table(path, *assemble(header, cells, np.arange(len(body)) + at + 2, problems, notices))
    problems.raise_if_any()
    return table


def _read(
    data: bytes,
    path: Path,
    key: str,
    expected: Collection[str],
    wanted: str | None,
    notices: list[str],
) -> tuple[list[list[str]], set[int]]:
    """The sheet's rows as text, and the columns that hold fractions stored as numbers."""
    from openpyxl import load_workbook  # slow to import

    archive = ZipFile(io.BytesIO(data))
    if "[Content_Types].xml" not in archive.namelist():
        raise refuse(key, f"{path} is a zip archive, and no xlsx workbook. Unpack or convert it.")
    if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
        limit = f"{MAX_UNPACKED_BYTES:,} bytes, the limit for a workbook"
        raise refuse(key, f"{path} unpacks to more than {limit}. Save the table as CSV.")
    book = load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    sheet = _choose_sheet(book.worksheets, path, key, expected, wanted)
    if len(book.worksheets) > 1 and sheet.title != wanted:
        notices.append(f"{path.name}: read the sheet {quoted(sheet.title)}.")

    rows, typed, width = [], set(), 0
    for values in _rows(sheet):
        rows.append(_texts(values))
        typed |= {at for at, value in enumerate(values) if isinstance(value, float)}
        width = max(width, len(rows[-1]))
        check_size(len(rows), width, path, key)
    sheets = (name for name in archive.namelist() if "worksheets/" in name)
    if any(_FORMULA.search(archive.read(name)) for name in sheets):
        formulas = load_workbook(io.BytesIO(data), read_only=True)[sheet.title]
        _refuse_uncomputed(sheet, formulas, path)
    return rows, typed


def _choose_sheet(
    sheets: list[Any], path: Path, key: str, expected: Collection[str], wanted: str | None
) -> Any:
    by_title = {sheet.title: sheet for sheet in sheets}
    if wanted in by_title:
        return by_title[wanted]
    if wanted and key == "data.path":  # later files need not have the training file's sheets
        hint = f"{did_you_mean(wanted, by_title)}\nIts sheets: {listing(list(by_title))}"
        raise refuse("data.sheet", f"{path.name} has no sheet {quoted(wanted)}.{hint}")
    keys = set(map(name_key, expected))
    fits = {}
    for sheet in sheets:
        rows = [_texts(values) for values in islice(_rows(sheet), SAMPLE_LINES)]
        if sheet.sheet_state == "visible" and (at := find_header(rows, expected)) is not None:
            fits[sheet.title] = len(keys & set(map(name_key, rows[at])))
    best = [title for title, fit in fits.items() if fit == max(fits.values())]
    if len(best) > 1:
        reason = f"{path.name} has several sheets that could be the table: {listing(best)}."
        raise refuse("data.sheet", f"{reason} Name one.")
    return by_title[best[0]] if best else sheets[0]


def _rows(sheet: Any, values_only: bool = True) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
    yield from sheet.iter_rows(values_only=values_only)


def _texts(values: tuple[Any, ...]) -> list[str]:
    texts = [_text(value) for value in values]
    while texts and not texts[-1]:
        texts.pop()
    return texts


def _text(value: Any) -> str:
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else str(value).strip()


def _refuse_uncomputed(results: Any, formulas: Any, path: Path) -> None:
    """A program may write a formula without its result, which would pass for a missing value."""
    for row in zip(_rows(results, False), _rows(formulas, False), strict=True):
        for result, cell in zip(*row, strict=True):
            if cell.data_type == "f" and result.value is None and result.data_type == "n":
                reason = "This formula has no saved result. Open the workbook and save it again."
                raise refuse(f"{path}, cell {cell.coordinate}", reason)
