"""An order of training whose batches need little padding."""

from functools import lru_cache, partial

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources.shuffle import hashed

_GROUP = 32
"""Examples of like lengths that come together. It suits a batch of this size, or a part of it."""
_GROUPS_SORTED_TOGETHER = 16
_EXAMPLES_STREAM, _GROUPS_STREAM = 11, 12


class GroupedByLength:
    """An `Order` in which examples of like `sizes` follow each other."""

    def __init__(self, sizes: NDArray[np.int64]) -> None:
        self._count = len(sizes)
        self._epoch = lru_cache(maxsize=2)(partial(grouped_order, sizes))

    def __call__(self, seed: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        epochs, places = np.divmod(positions, self._count)
        rows = np.empty(len(positions), np.int64)
        for epoch in np.unique(epochs).tolist():
            rows[epochs == epoch] = self._epoch(seed, epoch)[places[epochs == epoch]]
        return rows


def grouped_order(sizes: NDArray[np.int64], seed: int, epoch: int) -> NDArray[np.int64]:
    """An epoch's order: shuffled, sorted by size in stretches, and then shuffled by groups."""
    places = np.arange(len(sizes)) + epoch * len(sizes)
    order = np.argsort(hashed(seed, _EXAMPLES_STREAM, places))
    whole = len(order) // _GROUP * _GROUP
    stretches = np.arange(whole) // (_GROUP * _GROUPS_SORTED_TOGETHER)
    groups = order[np.lexsort((sizes[order[:whole]], stretches))].reshape(-1, _GROUP)
    groups = groups[np.argsort(hashed(seed, _GROUPS_STREAM, places[: len(groups)]))]
    return np.concatenate([groups.ravel(), order[whole:]])
