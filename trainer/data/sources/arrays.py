"""Sources over whole arrays, and over other sources."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources import Arrays, Rows, Source
from trainer.signature import INPUTS, Field


class ArraySource(Source):
    """Examples that lie in arrays, in memory or mapped from the cache."""

    def __init__(
        self, arrays: Arrays, origins: NDArray[Any], lengths: NDArray[Any] | None = None
    ) -> None:
        """Wrap arrays by field. With `lengths`, the inputs are padded."""
        self._arrays, self.origins, self.lengths = arrays, origins, lengths

    @cached_property
    def fields(self) -> dict[str, Field]:
        padded = self.lengths is not None
        return {
            name: Field(array.shape[1:], array.dtype.name, padded and name == INPUTS)
            for name, array in self._arrays.items()
        }

    @property
    def arrays(self) -> Arrays:
        return self._arrays

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        return {name: array[rows] for name, array in self._arrays.items()}


class ChainSource(Source):
    """The examples of several sources with the same unpadded fields, end to end."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.origins = np.concatenate([source.origins for source in sources])

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._sources[0].fields

    @property
    def arrays(self) -> Arrays:
        return {}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        rows = np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        taken = {name: np.empty((len(rows), *f.shape), f.dtype) for name, f in self.fields.items()}
        start = 0
        for source in self._sources:
            here = (rows >= start) & (rows < start + len(source))
            own = source.take(rows[here] - start, None if keys is None else keys[here])
            for name, array in own.items():
                taken[name][here] = array
            start += len(source)
        return taken


class InputRows(Source):
    """Examples to predict, with no target or weight. They are encoded as they are taken."""

    def __init__(
        self,
        fields: Mapping[str, Field],
        encode: Callable[[Rows], Arrays],
        origins: NDArray[Any],
        carried: dict[str, list[str]],
        lengths: NDArray[Any] | None = None,
    ) -> None:
        self._fields, self._encode, self.origins, self.lengths = fields, encode, origins, lengths
        self.carried = carried
        """Columns of text that the predictions repeat."""

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._fields

    @property
    def arrays(self) -> Arrays:
        return {}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        return self._encode(rows)
