"""Documents end to end, cut into a language model's windows."""

import hashlib
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.corpus.selection import Documents
from trainer.data.corpus.token_file import TokenFile
from trainer.data.sources.base import Arrays, Places, Rows, Source, row_numbers
from trainer.data.sources.windows import NO_TARGET, window_count
from trainer.signature import INPUTS, TARGET, Field

BLOCK_DOCUMENTS = 1024
_BLOCKS_KEPT = 256
_MOST_TOKENS_IN_MEMORY = 2**23


class _Runs(NamedTuple):
    """A block's chosen documents, with neighbours joined."""

    starts: NDArray[np.int64]
    """Where each run begins in the stream, and then where the last one ends."""
    offsets: NDArray[np.int64]
    """Where each begins in its file's tokens."""


class TokenStream:
    """The tokens of some documents in the order of their files, by position.

    It holds four numbers for each block of documents, and reads the rest from the files' indexes.
    """

    def __init__(self, documents: Documents) -> None:
        self._documents = documents
        self._runs = lru_cache(_BLOCKS_KEPT)(self._read_runs)
        digest, blocks = hashlib.sha256(), []
        self.tokens = self.documents = 0
        for number, chunk in enumerate(documents.corpus.chunks):
            index, offset = chunk.index(), 0
            chosen = documents.chosen(index)
            digest.update(np.stack([index["size"], index["checksum"]], axis=1)[chosen].tobytes())
            self.documents += int(chosen.sum())
            for first in range(0, len(index), BLOCK_DOCUMENTS):
                sizes = index["size"][first : first + BLOCK_DOCUMENTS]
                if own := int(sizes[chosen[first : first + BLOCK_DOCUMENTS]].sum()):
                    blocks.append((self.tokens, number, first, offset))
                self.tokens, offset = self.tokens + own, offset + int(sizes.sum())
        self._blocks = np.array(blocks, np.int64).reshape(-1, 4)
        self._starts = self._blocks[:, 0].copy()
        self.digest = digest.hexdigest()
        """Of the documents' tokens, however they are spread over files."""

    def read(self, position: int, count: int) -> Iterator[NDArray[np.integer]]:
        """The stored numbers of `count` tokens, or of those up to the end, in pieces."""
        end = min(position + count, self.tokens)
        while position < end:
            block = self._block_at(position)
            starts, offsets = self._runs(block)
            run = int(starts.searchsorted(position, "right")) - 1
            size = min(end, int(starts[run + 1])) - position
            yield self._chunk(block).tokens(int(offsets[run] + position - starts[run]), size)
            position += size

    def locate(self, position: int) -> tuple[int, str]:
        """The line and the file of the document that a token belongs to."""
        block = self._block_at(position)
        start, _, first, _ = self._blocks[block].tolist()
        index = self._chunk(block).index(first, BLOCK_DOCUMENTS)
        index = index[self._documents.chosen(index)]
        entry = index[index["size"].cumsum().searchsorted(position - start, "right")]
        return int(entry["line"]), str(self._chunk(block).paths[entry["file"]])

    def _block_at(self, position: int) -> int:
        return int(self._starts.searchsorted(position, "right")) - 1

    def _chunk(self, block: int) -> TokenFile:
        return self._documents.corpus.chunks[int(self._blocks[block, 1])]

    def _read_runs(self, block: int) -> _Runs:
        start, _, first, offset = self._blocks[block].tolist()
        index = self._chunk(block).index(first, BLOCK_DOCUMENTS)
        bounds = offset + np.append(0, index["size"].cumsum(dtype=np.int64))
        edges = np.flatnonzero(np.diff(self._documents.chosen(index), prepend=False, append=False))
        begins, ends = bounds[edges[::2]], bounds[edges[1::2]]
        return _Runs(start + np.append(0, (ends - begins).cumsum()), begins)


class PackedWindows(Source):
    """Windows on a stream of documents. Only the last has places with no target."""

    streamed = True

    def __init__(
        self,
        stream: TokenStream,
        context: int,
        stride: int,
        numbers: NDArray[np.int32] | None,
        *,
        held_out: bool,
    ) -> None:
        """`numbers` turns stored numbers into tokens."""
        self._stream, self._context, self._stride, self._numbers = stream, context, stride, numbers
        self._held_out = held_out
        self._count = window_count(stream.tokens, context, stride)

    def __len__(self) -> int:
        return self._count

    @property
    def fields(self) -> Mapping[str, Field]:
        return dict.fromkeys((INPUTS, TARGET), Field((self._context,), "int32"))

    @cached_property
    def arrays(self) -> Arrays:
        """All of a small held-out split, which is scored often and gives the baseline."""
        small = self._held_out and self._count * self._context <= _MOST_TOKENS_IN_MEMORY
        return self._read(np.arange(self._count)) if small else {}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        if self.arrays:
            return {name: array[rows] for name, array in self.arrays.items()}
        return self._read(row_numbers(rows, self._count))

    def locate(self, rows: Rows) -> Places:
        starts = row_numbers(rows, self._count) * self._stride
        places = [self._stream.locate(start) for start in starts.tolist()]
        return Places(np.array([line for line, _ in places], np.int64), [f for _, f in places])

    def _read(self, rows: NDArray[np.int64]) -> Arrays:
        tokens = np.full((len(rows), self._context + 1), NO_TARGET, np.int32)
        for window, row in zip(tokens, rows.tolist(), strict=True):
            at = 0
            for piece in self._stream.read(row * self._stride, len(window)):
                known = piece if self._numbers is None else self._numbers.take(piece, mode="clip")
                window[at : at + len(piece)] = known
                at += len(piece)
        targets = tokens[:, 1:].copy()
        return {INPUTS: np.where(targets == NO_TARGET, 0, tokens[:, :-1]), TARGET: targets}
