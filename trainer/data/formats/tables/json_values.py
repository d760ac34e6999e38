"""Decodes JSON a row at a time, since its values take many times the memory of its text."""

import codecs
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from trainer.data.formats.tables import table_file
from trainer.data.formats.tables.table_file import TableFile
from trainer.errors import InputError, refuse
from trainer.wording import quoted

_WINDOW_BYTES = 2**20
_MEMORY_PER_VALUE = 160
_SPACE = re.compile(r"\s*")
_AFTER_ITEM = re.compile(r"\s*([,\]])\s*")


class Number(str):
    """A number as the file spells it."""

    __slots__ = ()


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Make a dict of a JSON object, and refuse a key that it has twice."""
    found = dict(pairs)
    if len(found) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"An object has the key {quoted(name)} twice. Give each its own name.")
    return found


def without_nulls(value: Any) -> Any:
    """Drop the keys that are null, as Arrow gives each object the keys of all the others."""
    if isinstance(value, list):
        return list(map(without_nulls, value))
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return value


_DECODER = json.JSONDecoder(
    object_pairs_hook=unique_keys, parse_float=Number, parse_int=Number, parse_constant=Number
)


def decode_lines(text: bytes, file: TableFile) -> Iterator[tuple[int, Any]]:
    """The value on each line that has one, with the line's number."""
    file.check_lines(text)
    for number, line in enumerate(io.BytesIO(text), start=1):
        if not line.isspace():
            yield number, _decode(line, file, number, " Each line must hold one whole object.")


def decode_whole(text: bytes, file: TableFile) -> Any:
    if len(text) > table_file.MAX_ROW_BYTES:
        limit = f"{table_file.MAX_ROW_BYTES:,} bytes, the limit for one"
        raise file.refuse(f"is a JSON object of more than {limit}. Save it as JSON Lines.")
    return _decode(text, file, 1, "")


def decode_items(text: bytes, file: TableFile) -> Iterator[Any]:
    """The items of the list that `text` holds, decoded from a window that moves along it."""
    start, size, ended = text.index(b"[") + 1, _WINDOW_BYTES, False
    while not ended:
        _check_memory(piece := text[start : start + size], file)
        window, at = codecs.utf_8_decode(piece)[0], 0
        try:
            while not ended:
                value, end = _DECODER.raw_decode(window, _skip_space(window, at))
                if not (after := _AFTER_ITEM.match(window, end)):
                    end = _skip_space(window, end)
                    raise json.JSONDecodeError("Expecting ',' delimiter", window, end)
                at, ended = after.end(), after[1] == "]"
                yield value
        except (ValueError, RecursionError) as error:
            if start + size >= len(text) or not _is_cut_off(error):
                raise _not_json(error, file, text.count(b"\n", 0, start) + 1, "") from None
        if not at and size >= table_file.MAX_ROW_BYTES:
            raise file.refuse_long_row(str(file.path))
        start, size = start + len(window[:at].encode()), _WINDOW_BYTES if at else 4 * size
    if extra := re.compile(rb"\S").search(text, start):
        line = text.count(b"\n", 0, extra.start()) + 1
        raise refuse(f"{file.path}, line {line}", "This is not JSON: it goes on after the list.")


def _skip_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _is_cut_off(error: Exception) -> bool:
    """Whether the fault may be only that the window ends."""
    return isinstance(error, json.JSONDecodeError) and (
        error.msg.startswith("Unterminated") or len(error.doc) - error.pos < 16
    )


def _check_memory(text: bytes, file: TableFile) -> None:
    if len(text) > _WINDOW_BYTES:
        values = sum(map(text.count, (b",", b"[", b"{")))
        file.check_memory(5 * len(text) + _MEMORY_PER_VALUE * values)


def _decode(text: bytes, file: TableFile, line: int, hint: str) -> Any:
    _check_memory(text, file)
    try:
        return _DECODER.decode(text.rstrip().decode())
    except (ValueError, RecursionError) as error:
        raise _not_json(error, file, line, hint) from None


def _not_json(error: Exception, file: TableFile, line: int, hint: str) -> InputError:
    reason = "The JSON is nested too deeply." if isinstance(error, RecursionError) else str(error)
    if isinstance(error, json.JSONDecodeError):
        line += error.lineno - 1
        near = quoted(error.doc[error.pos : error.pos + 20])
        reason = f"This is not JSON: {error.msg.removesuffix(' at')} at {near}.{hint}"
    return refuse(f"{file.path}, line {line}", reason)
