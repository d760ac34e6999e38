"""Decides which tensor goes into which file. The file is the unit that checkpoints can share."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from trainer.checkpoint.format.arrays import Array

FILE_BYTES = 256 * 2**20
"""Reading a file takes twice its size in memory, so a new one is begun past this."""
ALONE_BYTES = 64 * 2**10
"""With deduplication, a tensor of this size has a file to itself."""
BLOCK_BYTES = 2**20
MAX_BLOCKS = 128

_GROUPED = re.compile(r"([a-z]{1,32})/(.+)", re.DOTALL)
_UNGROUPED = "state"


@dataclass(frozen=True)
class Entry:
    """A tensor, or a block of its rows, as an entry of a file."""

    tensor: str
    key: str
    """Its name in the file. Without `model/` or `best/`, equal weights make equal files."""
    array: Array
    top: int = 0
    """The row of the tensor at which it begins."""


def pack(arrays: Mapping[str, Array], deduplicate: bool) -> dict[str, list[Entry]]:
    """Assign tensors to files, by the file's stem. A tensor's blocks come in order."""
    groups: dict[str, list[Entry]] = defaultdict(list)
    for name in sorted(arrays):
        match = _GROUPED.fullmatch(name)
        group, key = match.groups() if match and match[1] != _UNGROUPED else (_UNGROUPED, name)
        groups[group].append(Entry(name, key, arrays[name]))
    return {
        f"{group}-{index}" if index else group: entries
        for group, members in groups.items()
        for index, entries in enumerate(_files(members, deduplicate))
    }


def _files(entries: list[Entry], deduplicate: bool) -> Iterator[list[Entry]]:
    together: list[Entry] = []
    size = 0
    for entry in entries:
        length = len(entry.array.data)
        if deduplicate and length >= ALONE_BYTES:
            yield from ([block] for block in _blocks(entry))
            continue
        if together and size + length > FILE_BYTES:
            yield together
            together, size = [], 0
        together.append(entry)
        size += length
    if together:
        yield together


def _blocks(entry: Entry) -> list[Entry]:
    length, rows = len(entry.array.data), entry.array.shape[0]
    count = min(length // BLOCK_BYTES, MAX_BLOCKS, rows)
    if count < 2:
        return [entry]
    height = -(-rows // count)
    return [
        Entry(entry.tensor, f"{entry.key}@{start}", entry.array.rows(start, start + height), start)
        for start in range(0, rows, height)
    ]
