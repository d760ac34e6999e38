"""Prompts and answers of an encoder-decoder, in batches that hold little padding."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Indices
from trainer.data.sources import Arrays, Rows, Source
from trainer.data.sources.base import row_numbers
from trainer.data.sources.shuffle import hashed
from trainer.signature import INPUTS, TARGET, WEIGHT, Field

Pair = tuple[NDArray[np.int32], NDArray[np.int32]]
"""The tokens of a prompt and of its answer."""
Bucket = tuple[int, int]
"""The lengths that prompts and answers are padded to."""

PADDING = -1
"""On both sides. A tokenizer's own may be a token that texts hold too."""
_QUANTILES = (0.4, 0.65, 0.85, 0.95, 0.99, 1.0)
_BLOCK = 64
"""Examples of like lengths that follow each other in training."""
_MOST_WHOLE_TOKENS = 2**24
_EXAMPLES_STREAM, _BLOCKS_STREAM = 11, 12


def _sizes(pairs: Sequence[Pair]) -> Indices:
    return np.array([(len(prompt), len(answer)) for prompt, answer in pairs])


def buckets_for(pairs: Sequence[Pair]) -> list[Bucket]:
    """Choose a few buckets, each as long on both sides as the one before. The last holds all."""
    bounds = np.quantile(_sizes(pairs), _QUANTILES, axis=0, method="higher")
    return sorted({(prompt, answer) for prompt, answer in bounds.tolist()})


def bucket_numbers(pairs: Sequence[Pair], buckets: Sequence[Bucket]) -> Indices:
    """For each pair, the first bucket that holds it."""
    holds = (_sizes(pairs)[:, None] <= np.array(buckets)).all(axis=2)
    return np.asarray(holds.argmax(axis=1))


class Seq2SeqSource(Source):
    """Pairs that are padded as they are taken. A bucket goes by the sum of its two lengths."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        buckets: Sequence[Bucket],
        origins: NDArray[Any],
        weights: NDArray[np.float32] | None,
    ) -> None:
        self._pairs, self.origins, self._weights = pairs, origins, weights
        totals = [sum(bucket) for bucket in buckets]
        self.lengths = np.array(totals)[bucket_numbers(pairs, buckets)]
        self.order = self._rows_at
        self._epoch = lru_cache(maxsize=2)(self._shuffle)
        self._fields = {
            name: Field((own[-1],), "int32", True, cuts=tuple(zip(totals, own, strict=True)))
            for name, own in zip((INPUTS, TARGET), zip(*buckets, strict=True), strict=True)
        }
        if weights is not None:
            self._fields[WEIGHT] = Field((), "float32")
        small = len(pairs) * totals[-1] <= _MOST_WHOLE_TOKENS
        self._arrays = self._padded(np.arange(len(pairs))) if small else {}

    @property
    def fields(self) -> dict[str, Field]:
        return self._fields

    @property
    def arrays(self) -> Arrays:
        return self._arrays

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        if self._arrays:
            return {name: array[rows] for name, array in self._arrays.items()}
        return self._padded(row_numbers(rows, len(self)))

    def _padded(self, rows: Indices) -> Arrays:
        built: Arrays = {} if self._weights is None else {WEIGHT: self._weights[rows]}
        for side, name in enumerate((INPUTS, TARGET)):
            built[name] = np.full((len(rows), *self._fields[name].shape), PADDING, np.int32)
            for padded, row in zip(built[name], rows.tolist(), strict=True):
                tokens = self._pairs[row][side]
                padded[: len(tokens)] = tokens
        return {name: built[name] for name in self._fields}

    def _rows_at(self, seed: int, positions: Indices) -> Indices:
        epochs, places = np.divmod(positions, len(self))
        rows = np.empty_like(positions)
        for epoch in np.unique(epochs).tolist():
            rows[epochs == epoch] = self._epoch(seed, epoch)[places[epochs == epoch]]
        return rows

    def _shuffle(self, seed: int, epoch: int) -> Indices:
        """Shuffle, gather blocks of like lengths, and shuffle those. The remainder comes last."""
        assert self.lengths is not None
        count, whole = len(self), len(self) // _BLOCK * _BLOCK
        numbers = np.arange(count) + epoch * count
        drawn = np.argsort(hashed(seed, _EXAMPLES_STREAM, numbers))
        blocks = np.argsort(self.lengths[drawn[:whole]], kind="stable").reshape(-1, _BLOCK)
        blocks = blocks[np.argsort(hashed(seed, _BLOCKS_STREAM, numbers[: len(blocks)]))]
        return np.concatenate([drawn[np.sort(blocks, axis=1).ravel()], drawn[whole:]])
