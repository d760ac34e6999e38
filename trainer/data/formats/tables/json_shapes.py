"""Finds the rows in a file that is one JSON object: any of pandas' orients, or a wrapped list."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.data.formats.tables.table_file import TableFile
from trainer.data.spelling import name_key
from trainer.errors import refuse
from trainer.wording import listing, quoted

_ROW_NUMBER = re.compile(r"[-\d:.TZ ]+")
_WAY_OUT = "Save the table as a list of objects, or as JSON Lines."

NumberedRows = Iterable[tuple[int, Any]]


def rows_of(document: dict[str, Any], file: TableFile) -> Iterable[Any]:
    """Each row as an object. A document that holds no table is one row itself."""
    values = list(document.values())
    if any(_is_scalar(value) and _expects(file, [name]) for name, value in document.items()):
        return [document]
    names, data = document.get("columns"), document.get("data", document.get("rows")) or []
    if _is_list_of(names, str) and _is_list_of(data, list):
        return _objects(names, data, file)
    if isinstance(schema := document.get("schema"), dict) and _is_list_of(data, dict):
        numbered = schema.get("primaryKey") == ["index"]  # pandas' unnamed index
        return ({k: v for k, v in row.items() if not (numbered and k == "index")} for row in data)
    lists = dict(_lists_of_objects(document))
    if lists and not _expects(file, document):
        return _wrapped_rows(lists, file)
    if len(values) > 1 and _is_list_of(values, list):
        return _from_lists(document, file)
    if _is_list_of(values, dict):
        return _from_objects(document, file)
    return [document]


def under_names(names: Any, rows: NumberedRows, file: TableFile) -> NumberedRows:
    """Turn rows that are lists into objects."""
    if len(set(names)) < len(names):
        raise file.refuse("has two columns of one name. Give each its own name.")
    for number, row in rows:
        if not isinstance(row, list | tuple) or len(row) != len(names):
            reason = f"The row must be a list of {len(names):,} cells, one for each column."
            raise refuse(f"{file.path}, row {number}", reason)
        yield number, dict(zip(names, row, strict=True))


def _objects(names: Any, rows: Any, file: TableFile) -> Iterator[Any]:
    return (row for _, row in under_names(names, enumerate(rows, start=1), file))


def _is_scalar(value: Any) -> bool:
    return not isinstance(value, dict | list)


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _expects(file: TableFile, names: Iterable[str]) -> bool:
    return any(name_key(name) in file.expected_keys for name in names)


def _lists_of_objects(
    document: dict[str, Any], prefix: str = ""
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    for name, value in document.items():
        if _is_list_of(value, dict):
            yield prefix + name, value
        elif isinstance(value, dict) and prefix.count(".") < 3 and not _ROW_NUMBER.fullmatch(name):
            yield from _lists_of_objects(value, f"{prefix}{name}.")


def _wrapped_rows(lists: dict[str, list[dict[str, Any]]], file: TableFile) -> list[dict[str, Any]]:
    fitting = [name for name, rows in lists.items() if _expects(file, rows[0])] or list(lists)
    if len(fitting) > 1:
        reason = f"has several lists that could be the rows: {listing(fitting)}."
        raise file.refuse(f"{reason} Save each in a file of its own.")
    file.notices.append(f"{file.path.name}: read the rows under {quoted(fitting[0])}.")
    return lists[fitting[0]]


def _from_lists(columns: dict[str, list[Any]], file: TableFile) -> Iterator[dict[str, Any]]:
    if len(set(map(len, columns.values()))) > 1:
        raise file.refuse(f"holds lists of different lengths, which are no columns. {_WAY_OUT}")
    return _objects(list(columns), zip(*columns.values(), strict=True), file)


def _from_objects(outer: dict[str, dict[str, Any]], file: TableFile) -> Iterable[dict[str, Any]]:
    """Read an object of objects, whose outer keys name the columns or else the rows."""
    inner = dict.fromkeys(key for value in outer.values() for key in value)
    if _expects(file, (f"{name}.{key}" for name, value in outer.items() for key in value)):
        return [outer]

    def like_columns(names: Iterable[str]) -> tuple[bool, bool]:
        return not all(map(_ROW_NUMBER.fullmatch, names)), _expects(file, names)

    if like_columns(inner) > like_columns(outer):
        return outer.values()
    if like_columns(inner) == like_columns(outer):
        raise file.refuse(f"does not show whether its keys name rows or columns. {_WAY_OUT}")
    file.check_size(len(inner), len(outer))
    return ({name: cells.get(row) for name, cells in outer.items()} for row in inner)
