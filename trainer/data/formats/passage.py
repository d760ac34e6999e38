"""Reads running text."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from trainer.data.formats.text_files import read_bytes, to_text
from trainer.errors import refuse
from trainer.schema.data import DataSpec, TextSpec

_BLOCK_BYTES = 2**20
MAX_BYTES = 2**28
"""A new run takes a longer text as documents, which need not fit in memory."""


@dataclass(frozen=True)
class Passage:
    """A stretch of a text file, held as UTF-8: one emoji would quadruple a `str`."""

    utf8: memoryview
    path: Path
    first_line: int = 1

    def blocks(self) -> Iterator[str]:
        starts = range(0, len(self.utf8), _BLOCK_BYTES)
        return codecs.iterdecode((bytes(self.utf8[s : s + _BLOCK_BYTES]) for s in starts), "utf-8")

    @cached_property
    def characters(self) -> int:
        return sum(map(len, self.blocks()))

    def cut(self, characters: int) -> tuple["Passage", "Passage"]:
        """Cut it in two, after so many characters."""
        offset, line = 0, self.first_line
        for block in self.blocks():
            taken = block[:characters]
            offset, line = offset + len(taken.encode()), line + taken.count("\n")
            characters -= len(taken)
        before = Passage(self.utf8[:offset], self.path, self.first_line)
        return before, Passage(self.utf8[offset:], self.path, line)

    def first_lines(self, count: int, stride: int, tokens: int) -> NDArray[np.int32]:
        """The line on which each window begins: exact for characters, and near for other tokens."""
        lines = np.empty(count, np.int32)
        step, line, start, first = stride * self.characters, self.first_line, 0, 0
        for block in self.blocks():
            end = start + len(block)
            last = min(count, -(-end * tokens // step))
            breaks = np.flatnonzero(np.frombuffer(block.encode("ascii", "replace"), np.uint8) == 10)
            offsets = np.arange(first, last) * step // tokens - start
            lines[first:last] = line + np.searchsorted(breaks, offsets)
            line, start, first = line + len(breaks), end, last
        return lines


def read_passage(spec: DataSpec, path: Path, key: str, notices: list[str]) -> Passage:
    """Read a text file in any encoding and with any line ends. It always ends in a line feed."""
    data = read_bytes(path, key, MAX_BYTES, "a text")
    if data.startswith((b"PAR1", b"PK\x03\x04")) and b"\0" in data:
        raise refuse(key, f"{path} is a table, and no running text.")
    data = to_text(data, path, key, spec.encoding if isinstance(spec, TextSpec) else None, notices)
    if data.isspace():
        raise refuse(key, f"{path} holds no text.")
    return Passage(memoryview(data), path)
