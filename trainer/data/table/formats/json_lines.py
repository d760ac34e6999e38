"""Reads JSON Lines, or one JSON list of objects."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.data.table.cells import Table, check_size
from trainer.data.table.formats.assembly import Header, assemble
from trainer.errors import Problems, refuse
from trainer.wording import quoted

_ROWS_AT_ONCE = 2**14
_LINES = re.compile(rb'\s*\{\s*["}]')
_LIST = re.compile(rb"\s*\[\s*\{")
_OPENS = re.compile(rb"(?m)^ *[\[{]")

Record = dict[str, str]


class _Number(str):
    """A number as the file spells it."""


def is_json(text: bytes, path: Path) -> bool:
    named = {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes[-2:]))
    return bool(_LINES.match(text) or _LIST.match(text) or (named and _OPENS.search(text, 0, 4096)))


def read_json(text: bytes, path: Path, key: str, notices: list[str]) -> Table:
    unit, records = (
        ("row", _listed(text, path)) if _LIST.match(text) else ("line", _lines(text, path))
    )
    names: list[str] = []
    chunks: dict[str, list[pa.StringArray]] = {}
    typed: set[str] = set()
    lines = [np.zeros(0, dtype=np.int64)]
    while batch := dict(islice(records, _ROWS_AT_ONCE)):
        rows = sum(map(len, lines))
        for record in batch.values():
            if not record.keys() <= chunks.keys():
                check_size(rows, len(record.keys() | chunks.keys()), path, key)
                _merge_names(names, record)
                chunks |= {n: [pa.nulls(rows, pa.string())] for n in record if n not in chunks}
        check_size(rows + len(batch), len(names), path, key)
        for name in names:
            cells = [record.get(name, "") for record in batch.values()]
            if _Number in map(type, cells):
                typed.add(name)
            chunks[name].append(_as_array(cells, list(batch), f"{path}, {unit}"))
        lines.append(np.fromiter(batch, dtype=np.int64))
    header = Header(path, names, unit, typed={at for at, n in enumerate(names) if n in typed})
    columns = [pa.chunked_array(chunks.pop(name)) for name in names]
    problems = Problems()
    table = Table(path, *assemble(header, columns, np.concatenate(lines), problems, notices))
    problems.raise_if_any()
    return table


def _lines(text: bytes, path: Path) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(io.BytesIO(text), start=1):
        if not line.isspace():
            value = _decode(line.rstrip(), path, number, " Each line must hold one whole object.")
            yield number, _record(value, path, "line", number)


def _listed(text: bytes, path: Path) -> Iterator[tuple[int, Record]]:
    for number, value in enumerate(_decode(text, path, 1), start=1):
        yield number, _record(value, path, "row", number)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"An object has the key {quoted(name)} twice. Give each its own name.")
    return found


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_Number, parse_int=_Number, parse_constant=_Number
)


def _decode(text: bytes, path: Path, line: int, hint: str = "") -> Any:
    try:
        return _DECODER.decode(text.decode())
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        reason = (
            f"This is not JSON: {error.msg.removesuffix(' at')} at character {error.colno}.{hint}"
        )
    except ValueError as error:
        reason = str(error)
    except RecursionError:
        reason = "The JSON is nested too deeply."
    raise refuse(f"{path}, line {line}", reason)


def _record(value: Any, path: Path, unit: str, number: int) -> Record:
    try:
        if not isinstance(value, dict):
            raise ValueError('A row must be an object, as in {"size": 3, "label": "cat"}.')
        if all(isinstance(cell, str) for cell in value.values()):
            return value
        return _object(list(_flattened(value)))
    except (ValueError, RecursionError) as error:
        raise refuse(f"{path}, {unit} {number}", str(error)) from None


def _flattened(value: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, cell in value.items():
        if isinstance(cell, dict):
            yield from _flattened(cell, f"{prefix}{name}.")
        elif cell is None or isinstance(cell, str):
            yield prefix + name, cell or ""
        else:
            yield prefix + name, json.dumps(cell, ensure_ascii=False)


def _merge_names(names: list[str], record: Record) -> None:
    """A key that earlier rows left out goes after its neighbour, where a CSV would have it."""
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
