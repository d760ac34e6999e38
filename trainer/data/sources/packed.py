"""Rows that hold sequences of tokens, each with its own targets and positions."""

from bisect import bisect_left, insort
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Indices, Mask
from trainer.data.sources import Arrays, Rows, Source
from trainer.signature import INPUTS, POSITIONS, TARGET, WEIGHT, Field

_NO_TARGET = -1
_MOST_WHOLE_TOKENS = 2**24


def best_fit(sizes: Sequence[int], room: int, most: int) -> list[list[int]]:
    """Put each item, the largest first, in the fullest row that holds it and has under `most`."""
    rows: list[list[int]] = []
    rooms: list[int] = []
    with_room: dict[int, deque[int]] = defaultdict(deque)
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        if (at := bisect_left(rooms, sizes[item])) == len(rooms):
            row, left = len(rows), room
            rows.append([])
        else:
            row = with_room[left := rooms[at]].popleft()
            if not with_room[left]:
                del rooms[at]
        rows[row].append(item)
        if (left := left - sizes[item]) and len(rows[row]) < most:
            if not with_room[left]:
                insort(rooms, left)
            with_room[left].append(row)
    return rows


class Sequences:
    """Sequences of tokens, end to end. An item is one of them, or with two `sides` a pair."""

    def __init__(self, tokens: Sequence[NDArray[np.int32]], trained: Sequence[Mask], sides: int):
        self.tokens, self.trained, self.sides = (
            np.concatenate(tokens),
            np.concatenate(trained),
            sides,
        )
        self.offsets = np.cumsum([0, *map(len, tokens)])
        self.sizes: Indices = (np.diff(self.offsets) - 1).reshape(-1, sides).max(axis=1)
        """The places that each item takes in a row. A sequence's last token is only a target."""

    def of(self, item: int, side: int) -> tuple[NDArray[np.int32], Mask]:
        start, end = self.offsets[item * self.sides + side :][:2]
        return self.tokens[start:end], self.trained[start:end]


class PackedSource(Source):
    """Each row is some items, and then padding. It is put together as it is taken."""

    def __init__(
        self,
        sequences: Sequences,
        rows: Sequence[Sequence[int]],
        inputs: Mapping[str, Field],
        origins: NDArray[Any],
        weights: NDArray[np.float32] | None = None,
        buckets: Sequence[int] = (),
    ) -> None:
        """`origins` and `weights` are by item. The items of a row must have one weight."""
        self.sequences = sequences
        self._items = np.concatenate([np.asarray(row, dtype=np.int64) for row in rows])
        self._starts = np.cumsum([0, *map(len, rows)])
        firsts = self._items[self._starts[:-1]]
        self.origins, self._weights = origins[firsts], None if weights is None else weights[firsts]
        self._fields = {**inputs, TARGET: inputs[INPUTS]}
        if weights is not None:
            self._fields[WEIGHT] = Field((), "float32")
        if buckets:
            self.lengths = np.array(buckets)[np.searchsorted(buckets, sequences.sizes[firsts])]
        small = len(rows) * np.prod(inputs[INPUTS].shape) <= _MOST_WHOLE_TOKENS
        self._arrays = self._build(np.arange(len(rows))) if small else {}

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._fields

    @property
    def arrays(self) -> Arrays:
        return self._arrays

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        if self._arrays:
            return {name: array[rows] for name, array in self._arrays.items()}
        return self._build(np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows)

    def _build(self, rows: Indices) -> Arrays:
        sequences, shape = self.sequences, self._fields[INPUTS].shape
        inputs = np.zeros((len(rows), shape[0], sequences.sides), dtype=np.int32)
        targets = np.full_like(inputs, _NO_TARGET)
        positions = np.zeros(inputs.shape[:2], dtype=np.int32)
        places = np.arange(shape[0])
        for at, row in enumerate(rows):
            start = 0
            for item in self._items[self._starts[row] : self._starts[row + 1]]:
                for side in range(sequences.sides):
                    tokens, trained = sequences.of(item, side)
                    own = at, slice(start, start + len(tokens) - 1), side
                    inputs[own] = tokens[:-1]
                    targets[own] = np.where(trained[1:], tokens[1:], _NO_TARGET)
                end = start + int(sequences.sizes[item])
                positions[at, start:end], start = places[: end - start], end
            positions[at, start:] = places[: shape[0] - start]
        built: Arrays = {INPUTS: inputs, TARGET: targets}
        built = {name: array.reshape(len(rows), *shape) for name, array in built.items()}
        built[POSITIONS] = positions
        if self._weights is not None:
            built[WEIGHT] = self._weights[rows]
        return {name: built[name] for name in self._fields}
