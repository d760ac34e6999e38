"""Examples of many lengths, which are padded only as they are taken."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources import Arrays, Rows, Source
from trainer.data.sources.base import row_numbers
from trainer.signature import TARGET, WEIGHT, Field

_MOST_WHOLE_VALUES = 2**26


class Ragged(NamedTuple):
    """One field of all the examples, end to end."""

    values: NDArray[Any]
    padding: int


class RaggedSource(Source):
    """Pads examples to `width`, or to the longest of those that are taken if that is more."""

    def __init__(
        self,
        ragged: Mapping[str, Ragged],
        sizes: NDArray[np.int64],
        lengths: NDArray[np.int64],
        width: int,
        origins: NDArray[Any],
        weights: NDArray[np.float32] | None = None,
    ) -> None:
        """`sizes` are the examples' own, and `lengths` what each may be cut to."""
        self._ragged, self._sizes, self._width, self._weights = ragged, sizes, width, weights
        self._starts = np.cumsum(sizes) - sizes
        self.lengths, self.origins = lengths, origins

    @cached_property
    def fields(self) -> dict[str, Field]:
        found = {
            n: Field((self._width,), r.values.dtype.name, True) for n, r in self._ragged.items()
        }
        return found if self._weights is None else found | {WEIGHT: Field((), "float32")}

    @property
    def arrays(self) -> Arrays:
        """The targets and weights, unless a few long examples would make them huge."""
        longest, everything = int(self._sizes.max()), np.arange(len(self))
        if TARGET not in self._ragged or len(self) * longest > _MOST_WHOLE_VALUES:
            return {}
        found = {TARGET: self._padded(TARGET, everything, longest)}
        return found if self._weights is None else found | {WEIGHT: self._weights}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        rows = row_numbers(rows, len(self))
        width = max(self._width, (len(rows) and self.bucket_of(rows)) or 0)
        found = {name: self._padded(name, rows, width) for name in self._ragged}
        return found if self._weights is None else found | {WEIGHT: self._weights[rows]}

    def digest(self) -> str:
        content = hashlib.sha256(self._sizes.tobytes())
        for field in self._ragged.values():
            content.update(field.values.data)
        return content.hexdigest()

    def _padded(self, name: str, rows: NDArray[np.int64], width: int) -> NDArray[Any]:
        values, padding = self._ragged[name]
        real = np.arange(width) < self._sizes[rows, None]
        found = np.full(real.shape, padding, values.dtype)
        which, places = real.nonzero()
        found[real] = values[self._starts[rows][which] + places]
        return found
