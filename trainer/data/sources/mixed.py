"""Blends sources by weight, as a function of the position in the stream of examples."""

import hashlib
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources.arrays import ChainSource
from trainer.data.sources.base import Arrays, Places, Rows, Source, row_numbers
from trainer.data.sources.shuffle import shuffled
from trainer.signature import Field

_WHOLE = 2**31
"""Shares are whole numbers out of this, so that a position's source is exact however far it is."""


class MixedSource(ChainSource):
    """The examples of several sources end to end, which training draws by weight.

    The sources take turns, so that every batch has about its share of each. Each goes through
    its own examples in a new order each time, whatever epoch the run is in.
    """

    def __init__(self, sources: Sequence[Source], weights: Sequence[float]) -> None:
        super().__init__(sources)
        self.order = self._rows_at
        exact = [Fraction(str(weight)) for weight in weights]
        self.shares = [
            max(1, round(_WHOLE * weight / sum(exact[at:]))) for at, weight in enumerate(exact)
        ]
        """What each source takes of the positions that those before it leave."""

    def _rows_at(self, seed: int, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        rows, left, start = np.empty_like(positions), np.arange(len(positions)), 0
        for at, (source, share) in enumerate(zip(self._sources, self.shares, strict=True)):
            drawn = _drawn_before(positions, share)
            own = _drawn_before(positions + 1, share) > drawn
            rows[left[own]] = start + shuffled(seed, at, len(source), drawn[own])
            left, positions, start = left[~own], (positions - drawn)[~own], start + len(source)
        return rows


class MixedSample(Source):
    """A held-out mix: as many examples as its sources have together, drawn once by weight.

    So a mean over it is the weighted mean of the sources' own, as the training loss is.
    """

    def __init__(self, mix: MixedSource) -> None:
        self._mix = mix
        assert mix.order
        self._rows = np.sort(mix.order(0, np.arange(len(mix))))
        self.lengths = None if mix.lengths is None else mix.lengths[self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._mix.fields

    @cached_property
    def arrays(self) -> Arrays:
        return {name: array[self._rows] for name, array in self._mix.joined_arrays().items()}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        return self._mix.take(self._rows[rows], keys)

    def locate(self, rows: Rows) -> Places:
        return self._mix.locate(self._rows[row_numbers(rows, len(self))])


def mixed(
    parts: Sequence[tuple[Source, str]], weights: Sequence[float], *, training: bool
) -> tuple[Source, str]:
    """Blend one split of several sources with the same fields. Each comes with its digest."""
    sources, digests = zip(*parts, strict=True)
    mix = MixedSource(sources, weights)
    digest = hashlib.sha256(repr((digests, mix.shares)).encode()).hexdigest()
    return mix if training else sources[0] if len(sources) == 1 else MixedSample(mix), digest


def _drawn_before(positions: NDArray[np.int64], share: int) -> NDArray[Any]:
    """How many of the positions before each go to a source: `positions * share`, rounded."""
    wholes, rests = np.divmod(positions, _WHOLE)
    return np.asarray(wholes * share + (rests * share + _WHOLE // 2) // _WHOLE)
