"""Hashes of numbers, and a shuffle that is computed for each position and stored nowhere."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]

_ROUNDS = 6
_FEWEST_BITS = 3


def hashed(seed: int, stream: int, values: NDArray[Any]) -> Words:
    """Hash each value with SplitMix64. The streams of numpy's generators may change."""
    state = _absorb(np.array([seed], np.uint64), np.array([stream], np.uint64))
    return _absorb(state, values.astype(np.uint64))


def shuffled(seed: int, stream: int, count: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
    """The item at each position of an endless series of shuffles of `count` items.

    A Feistel network permutes a power of four, and is applied again until it gives an item.
    """
    passes, items = np.divmod(positions, count)
    keys, found = hashed(seed, stream, passes), items.astype(np.uint64)
    half = np.uint64(max(_FEWEST_BITS, -(-(count - 1).bit_length() // 2)))
    mask = (np.uint64(1) << half) - np.uint64(1)
    pending = np.arange(len(found))
    while len(pending):
        left, right, key = found[pending] >> half, found[pending] & mask, keys[pending]
        for turn in range(_ROUNDS):
            left, right = right, left ^ (_absorb(key + np.uint64(turn), right) & mask)
        found[pending] = (left << half) | right
        pending = pending[found[pending] >= count]
    return found.astype(np.int64)


def _absorb(state: Words, addend: Words) -> Words:
    state = state + addend * np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
