"""Finds tagged words in a table: whether it has any, and what its numbered tags stand for."""

import json
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from trainer.data.formats.tables.glimpse import likely_columns
from trainer.data.formats.tables.parquet import PARQUET_MAGIC
from trainer.data.formats.tables.parts import find_parts
from trainer.data.formats.tables.reading import read_table
from trainer.data.formats.tagged_words import TAGS, TOKENS, is_conll, is_one_of, items_of
from trainer.data.formats.unpack import open_unpacked, reading
from trainer.errors import InputError

_HEAD_BYTES = 2**15
_ROWS_INSPECTED = 100


def holds_tagged_words(path: Path, label: str | None) -> bool:
    """Whether a file is CoNLL, or has a tag for each token. Faults are left to the reader."""
    labels = [label] if label else list(TAGS)
    with suppress(InputError, pa.ArrowException), reading(str(path)):
        first = find_parts(path, str(path))[0]
        if not first.is_file():  # a pipe can be read only once
            return False
        with open_unpacked(first) as stream:
            head = stream.read(_HEAD_BYTES)
        if head.startswith(PARQUET_MAGIC) and not parquet.read_metadata(first).num_rows:
            # A frame's outline, from which `trainer.fit` drafts its config.
            lists = [each.name for each in parquet.read_schema(first) if each.type.num_fields]
            return _names_both(lists, labels)
        # Without these bytes, the tags of UTF-16 are plain too.
        head = head.translate(None, b"\0\xfe\xff").removeprefix(b"\xef\xbb\xbf")
        head = b"\n".join(head.splitlines())
        return is_conll(head, first) or _has_lists(first, labels)
    return False


def _names_both(names: Collection[str], labels: list[str]) -> bool:
    return all(any(is_one_of(name, known) for name in names) for known in (TOKENS, labels))


def _has_lists(path: Path, labels: list[str]) -> bool:
    if not _names_both(likely_columns(path), labels):
        return False
    table = read_table(path, str(path), labels, [])
    words, tags = (next(filter(None, map(table.find, known)), None) for known in (TOKENS, labels))
    if words is None or tags is None:
        return False
    pairs = zip(
        *(column.cells[:_ROWS_INSPECTED].to_pylist() for column in (words, tags)), strict=True
    )
    sizes = [(len(items_of(one)), len(items_of(other))) for one, other in pairs]
    return 2 * sum(1 < one == other for one, other in sizes) > sum(one != 1 for one, _ in sizes)


def stored_tag_names(path: Path, column: str) -> list[str]:
    """The names that the `datasets` library has saved for a column's numbers, if it has any."""
    first = find_parts(path, str(path))[0]
    with suppress(pa.ArrowException, OSError, LookupError, TypeError, ValueError):
        if first.is_file():
            stored = json.loads(parquet.read_schema(first).metadata[b"huggingface"])
            feature = stored["info"]["features"][column]
            item = feature[0] if isinstance(feature, list) else feature["feature"]
            return list(map(str, item["names"]))
    return []
