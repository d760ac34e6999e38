"""Samples of an array's examples and columns, for what cannot be summed a block at a time."""

import math
from collections.abc import Iterator

import numpy as np

from trainer.data import cache
from trainer.data.peaks import MOST_EXAMPLES
from trainer.data.stored_array import StoredArray
from trainer.data.table.cells import Floats, Indices, evenly

MOST_COLUMNS = 256
"""A longer last axis is not looked at index by index."""
_MOST_EACH = 4096


def some_examples(array: StoredArray, rows: Indices, most: int = MOST_EXAMPLES) -> Iterator[Floats]:
    """Evenly spaced, and flat."""
    size = math.prod(array.shape[1:])
    for block in cache.in_blocks(evenly(cache.sample_of(rows, size), most), 8 * size):
        yield from np.asarray(array.read(block), np.float64).reshape(len(block), size)


def some_columns(array: StoredArray, rows: Indices, width: int) -> Floats:
    """A row of values for each index of the last axis, or with a `width` of 1 for the whole."""
    steps = np.arange(math.prod(array.shape[1:]) // width)
    steps = evenly(steps, _MOST_EACH // min(len(rows), MOST_EXAMPLES))
    examples = some_examples(array, rows, _MOST_EACH // len(steps))
    return np.concatenate([example.reshape(-1, width)[steps] for example in examples]).T
