"""The likely columns of a table, from the start of its first file."""

import re
from pathlib import Path

from pyarrow import parquet

from trainer.data.formats.chat_columns import names_chats
from trainer.data.formats.tables.json_lines import is_json
from trainer.data.formats.tables.parquet import PARQUET_MAGIC
from trainer.data.formats.tables.parts import find_parts
from trainer.data.formats.unpack import open_unpacked, reading, unpacked_name
from trainer.data.spelling import name_key
from trainer.errors import InputError

_HEAD_BYTES = 2**20
_TOP_LINES = 10
"""A title may stand above the header."""
_JSON_KEY = re.compile(rb'"([\w -]{1,40})"\s*:')
_NOT_ASCII = bytes([0, *range(128, 256)])
_TABLES = (".csv", ".tsv", ".tab")


def likely_columns(path: Path) -> frozenset[str]:
    """Each as its `name_key`, with the nested keys of JSON too. Faults are left to the reader."""
    try:
        with reading(str(path)):
            first = find_parts(path, str(path))[0]
            # A pipe can be read only once.
            return frozenset(map(name_key, _names(first) if first.is_file() else ()))
    except InputError:
        return frozenset()


def _names(path: Path) -> list[str]:
    with open_unpacked(path) as stream:
        head = stream.read(_HEAD_BYTES)
        if head.startswith(PARQUET_MAGIC):
            return list(parquet.ParquetFile(stream, pre_buffer=False).schema_arrow.names)
    # This finds plain names in UTF-16, and after a byte order mark.
    head = head.translate(None, _NOT_ASCII)
    if is_json(head, path):
        return [name.decode() for name in _JSON_KEY.findall(head)]
    if not unpacked_name(path.name).lower().endswith(_TABLES):
        return []
    top = [line.decode() for line in head.splitlines()[:_TOP_LINES] if line.strip()] or [""]
    rows = [[name.strip("\"' ") for name in re.split(r"[,;\t|]", line)] for line in top]
    return next(filter(names_chats, rows), rows[0])
