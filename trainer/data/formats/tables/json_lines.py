"""Reads JSON Lines, a JSON list of rows, or a JSON object that holds a table."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data.cells import Table
from trainer.data.formats.tables.assembly import TableHeader, assemble_table
from trainer.data.formats.tables.header import has_header
from trainer.data.formats.tables.json_shapes import rows_of, under_names
from trainer.data.formats.tables.json_values import (
    Number,
    decode_items,
    decode_lines,
    decode_whole,
    unique_keys,
)
from trainer.data.formats.tables.layout import SAMPLE_LINES
from trainer.data.formats.tables.table_file import TableFile
from trainer.errors import refuse

MAX_NAME_CHARACTERS = 1000

_ROWS_AT_ONCE = 2**14
_CELLS_AT_ONCE = 2**18
_OBJECT = re.compile(rb'\s*+\{\s*+["}]')
_LIST = re.compile(rb'\s*+\[\s*+(?:\{|\[\s*+[-"\dntf])')
_SECOND_LINE = re.compile(rb"\s*+[^\n]*+(?:(?<=\})|(?<=\}[ \t]))\s++[\[{]")
_ROW_START = re.compile(rb'\s*+\[?\s*+(\{\s*+(?:"[^"\n]*+"|\})|\[)')
_OPENS = re.compile(rb"(?m)^ *[\[{]")

Record = dict[str, str]


def is_json(text: bytes, path: Path) -> bool:
    named = _has_suffix(path, ".json", ".jsonl", ".ndjson") and _OPENS.search(text, 0, 4096)
    return bool(_OBJECT.match(text) or _LIST.match(text) or named)


def read_json(text: bytes, file: TableFile) -> Table:
    file.check_size(_likely_rows(text), columns=1, size=len(text))
    values: Iterable[tuple[int, Any]]
    if _LIST.match(text):
        unit, values = "row", _named_rows(enumerate(decode_items(text, file), start=1), file)
    elif (
        _has_suffix(file.path, ".jsonl", ".ndjson")
        or not _OBJECT.match(text)
        or _SECOND_LINE.match(text)
    ):
        unit, values = "line", decode_lines(text, file)
    else:
        unit, values = "row", enumerate(rows_of(decode_whole(text, file), file), start=1)
    place = f"{file.path}, {unit}"
    if file.verbatim:
        values = ((number, _verbatim(value, place, number, file)) for number, value in values)
    return _table(((number, _record(value, place, number)) for number, value in values), unit, file)


def _likely_rows(text: bytes) -> int:
    """Estimate the rows by how the first begins, as decoding millions to count them is slow."""
    first = _ROW_START.match(text)
    return text.count(first[1]) if first else 0


def _has_suffix(path: Path, *suffixes: str) -> bool:
    return any(suffix.lower() in suffixes for suffix in path.suffixes[-2:])


def _named_rows(rows: Iterator[tuple[int, Any]], file: TableFile) -> Iterator[tuple[int, Any]]:
    """Turn rows that are lists into objects, by the names in the first of them."""
    sample = [next(rows)]
    if not isinstance(first := sample[0][1], list):
        yield from chain(sample, rows)
        return
    file.check_size(columns=len(first))
    sample += islice(rows, SAMPLE_LINES)
    names, *body = ([_text(cell) for cell in row] for _, row in sample if isinstance(row, list))
    if has_header(names, body, file, "row 1"):
        del sample[0]
    else:
        names = [f"column_{at + 1}" for at in range(len(first))]
    yield from under_names(names, chain(sample, rows), file)


def _table(records: Iterator[tuple[int, Record]], unit: str, file: TableFile) -> Table:
    names: list[str] = []
    chunks: dict[str, list[pa.StringArray]] = {}
    typed: set[str] = set()
    lines, rows, size = [np.zeros(0, dtype=np.int64)], 0, 0
    while batch := _next_batch(records):
        for record in batch.values():
            if not record.keys() <= chunks.keys():
                file.check_size(rows, len(record.keys() | chunks.keys()))
                _merge_names(names, record)
                chunks |= {n: [pa.nulls(rows, pa.string())] for n in record if n not in chunks}
        rows += len(batch)
        file.check_size(rows, len(names), size)
        for name in names:
            cells = [record.get(name, "") for record in batch.values()]
            if Number in map(type, cells):
                typed.add(name)
            chunks[name].append(_as_array(cells, list(batch), f"{file.path}, {unit}"))
            size += chunks[name][-1].nbytes - 4 * len(batch)
        lines.append(np.fromiter(batch, dtype=np.int64))
    header = TableHeader(
        file.path, names, unit, typed={at for at, n in enumerate(names) if n in typed}
    )
    columns = [pa.chunked_array(chunks.pop(name)) for name in names]
    return assemble_table(header, columns, np.concatenate(lines), file)


def _next_batch(records: Iterator[tuple[int, Record]]) -> dict[int, Record]:
    batch, cells = {}, 0
    for number, record in islice(records, _ROWS_AT_ONCE):
        batch[number] = record
        if (cells := cells + len(record)) > _CELLS_AT_ONCE:
            break
    return batch


def _record(value: Any, place: str, number: int) -> Record:
    try:
        if not isinstance(value, dict):
            raise ValueError('A row must be an object, as in {"size": 3, "label": "cat"}.')
        if all(isinstance(cell, str) for cell in value.values()):
            return value
        return unique_keys(list(_flattened(value)))
    except (ValueError, RecursionError) as error:
        raise refuse(f"{place} {number}", str(error)) from None


def _verbatim(row: Any, place: str, number: int, file: TableFile) -> Any:
    """Prepare a row whose cells are text to be read, with numbers in lists and objects unquoted."""

    def converted(value: Any, nested: bool) -> Any:
        if isinstance(value, dict):
            return {name: converted(item, nested) for name, item in value.items()}
        if isinstance(value, list):
            return [converted(item, True) for item in value]
        if isinstance(value, Number) and value == "NaN":  # Python's spelling of an empty cell
            return None
        return json.loads(value) if nested and isinstance(value, Number) else value

    def cell(name: str, value: Any) -> Any:
        if value and isinstance(value, dict) and file.keeps_whole(name, value):
            return _text(converted(value, True))
        return converted(value, False)

    try:
        return {name: cell(name, v) for name, v in row.items()} if isinstance(row, dict) else row
    except (ValueError, RecursionError) as error:
        raise refuse(f"{place} {number}", str(error)) from None


def _flattened(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    if len(prefix) > MAX_NAME_CHARACTERS:  # it is repeated for each key below
        raise ValueError(f"A column's name passes the limit of {MAX_NAME_CHARACTERS:,} characters.")
    for name, cell in value.items():
        if isinstance(cell, dict):
            yield from _flattened(cell, f"{prefix}{name}.")
        else:
            yield prefix + name, _text(cell)


def _text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    return json.dumps(cell, ensure_ascii=False)


def _merge_names(names: list[str], record: Record) -> None:
    """Insert a record's new keys after their neighbours, where a CSV would have them."""
    known, before = set(names), None
    for name in record:
        if name not in known:
            at = (
                0
                if before is None
                else len(names)
                if before == names[-1]
                else names.index(before) + 1
            )
            names.insert(at, name)
        before = name


def _as_array(cells: list[str], lines: list[int], place: str) -> pa.StringArray:
    try:
        return pa.array(cells, pa.string())
    except UnicodeEncodeError as error:
        line = lines[cells.index(error.object)]
        raise refuse(f"{place} {line}", "The text holds half of a character. Correct it.") from None
