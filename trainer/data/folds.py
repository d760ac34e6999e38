"""The examples of `data.fold=all`, which are both the training and the validation set."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Indices
from trainer.data.sources import Arrays, Rows, Source
from trainer.process.heartbeat import Heartbeat
from trainer.signature import FOLD, Field


class FoldedSource(Source):
    """The examples of another source, each with the number of its fold."""

    def __init__(self, source: Source, folds: Indices) -> None:
        self._source, self.folds, self.files = source, folds, source.files
        self.origins, self.lengths, self.streamed = source.origins, source.lengths, source.streamed

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        return {**self._source.fields, FOLD: Field((), self.folds.dtype.name)}

    @property
    def arrays(self) -> Arrays:
        return self._source.arrays | {FOLD: self.folds}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        return self._source.take(rows, keys) | {FOLD: self.folds[rows]}

    @property
    def can_prefetch(self) -> bool:
        return self._source.can_prefetch

    def start_readers(self, heartbeat: Heartbeat | None = None) -> None:
        self._source.start_readers(heartbeat)


class OutOfFold(FoldedSource):
    """The same as a validation set: only the model of an example's own fold may score it."""
