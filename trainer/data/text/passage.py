"""A stretch of running text."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

_BLOCK_BYTES = 2**20


@dataclass(frozen=True)
class Passage:
    """Held as UTF-8: as one `str`, a single emoji would make each character take four bytes."""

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
        """The first so many characters, and the rest."""
        offset, line = 0, self.first_line
        for block in self.blocks():
            taken = block[:characters]
            offset, line = offset + len(taken.encode()), line + taken.count("\n")
            characters -= len(taken)
        before = Passage(self.utf8[:offset], self.path, self.first_line)
        return before, Passage(self.utf8[offset:], self.path, line)
