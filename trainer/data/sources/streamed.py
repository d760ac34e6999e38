"""A source that reads a user's dataset each time that examples are taken."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources import Arrays, Rows, Source
from trainer.data.sources.base import row_numbers
from trainer.data.sources.reader_pool import ReaderPool
from trainer.data.sources.user_dataset import ExampleError
from trainer.process.heartbeat import Heartbeat
from trainer.signature import Field


class StreamedSource(Source):
    """One split of a user's dataset. All of its splits share a pool of readers."""

    streamed = True

    def __init__(
        self,
        pool: ReaderPool,
        origins: NDArray[Any],
        fields: Mapping[str, Field],
        known: Arrays,
        encode: Callable[[Arrays, NDArray[Any]], Arrays],
    ) -> None:
        """`known` are fields from the start. `encode` gets examples as read, and their rows."""
        self._pool, self.origins, self._fields = pool, origins, fields
        self._known, self._encode = known, encode

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._fields

    @property
    def arrays(self) -> Arrays:
        return self._known

    @property
    def can_prefetch(self) -> bool:
        # In this process, a thread that seeded the generators would disturb the model's draws.
        return self._pool.in_background

    def start_readers(self, heartbeat: Heartbeat | None = None) -> None:
        self._pool.start(heartbeat)

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        rows = row_numbers(rows, len(self))
        if not len(rows):
            return {name: np.empty((0, *f.shape), f.dtype) for name, f in self._fields.items()}
        # Padding repeats a few examples many times, all with one key.
        pairs = np.stack([rows, np.zeros_like(rows) if keys is None else keys], axis=1)
        _, first, copy_of = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
        order = np.argsort(first)
        distinct, chosen = rows[first[order]], None if keys is None else keys[first[order]]
        try:
            read = self._pool.read("example", self.origins[distinct], chosen)
            taken = self._encode(read, distinct)
        except ExampleError as error:
            raise self._pool.fault(error) from None
        if len(distinct) < len(rows):
            places = np.argsort(order)[copy_of.ravel()]
            taken = {name: array[places] for name, array in taken.items()}
        return {n: taken[n] if n in taken else self._known[n][rows] for n in self._fields}
