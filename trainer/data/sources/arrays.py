"""Sources over whole arrays, and over other sources."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources import Arrays, Rows, Source
from trainer.data.sources.base import Places, row_numbers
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
    """The examples of several sources with the same fields, end to end."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = sources
        self.streamed = any(source.streamed for source in sources)
        if sources[0].lengths is not None:
            self.lengths = np.concatenate([np.asarray(source.lengths) for source in sources])

    def __len__(self) -> int:
        return sum(map(len, self._sources))

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._sources[0].fields

    @property
    def arrays(self) -> Arrays:
        return {}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        rows = row_numbers(rows, len(self))
        taken = {name: np.empty((len(rows), *f.shape), f.dtype) for name, f in self.fields.items()}
        for source, here, own in self._divide(rows):
            for name, array in source.take(own, None if keys is None else keys[here]).items():
                taken[name][here] = array
        return taken

    def locate(self, rows: Rows) -> Places:
        rows = row_numbers(rows, len(self))
        lines, files = np.empty(len(rows), np.int64), np.full(len(rows), "", object)
        for source, here, own in self._divide(rows):
            lines[here], names = source.locate(own)
            files[here] = names or ""
        return Places(lines, files.tolist() if any(files) else None)

    def joined_arrays(self) -> Arrays:
        """Copy the whole arrays that all the sources have, end to end."""
        each = [source.arrays for source in self._sources]
        names = (name for name in self.fields if all(name in arrays for arrays in each))
        return {name: np.concatenate([arrays[name] for arrays in each]) for name in names}

    def _divide(
        self, rows: NDArray[np.int64]
    ) -> Iterator[tuple[Source, NDArray[np.bool_], NDArray[np.int64]]]:
        """Each source that has some of `rows`: which they are, and its own numbers for them."""
        start = 0
        for source in self._sources:
            if (here := (rows >= start) & (rows < start + len(source))).any():
                yield source, here, rows[here] - start
            start += len(source)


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
