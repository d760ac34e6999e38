"""Calls a model so that no member of a bag trains on its own fold, or scores another."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import nn

from trainer.data.folds import OutOfFold
from trainer.data.sources import Rows, Source
from trainer.engine.order import Integers
from trainer.models.bag import Bag
from trainer.runtime.calling import Forward, Outputs, call
from trainer.signature import BY_FOLD, FOLD, FOLD_MEMBER
from trainer.tasks.base import Batch, Task
from trainer.tasks.folds import without_fold


class Chunk(NamedTuple):
    """The examples of one forward pass in evaluation."""

    places: Rows
    """Among those that are evaluated."""
    first: int
    member: int | None = None
    """The member of a bag that has not trained on them."""

    def through(self, forward: Forward) -> Forward:
        """The model that may score these examples."""
        return forward if self.member is None else partial(forward, **{FOLD_MEMBER: self.member})


def chunks_by_length(
    source: Source, size_at: Callable[[int], int], rows: Integers | None = None
) -> Iterator[Chunk]:
    """Cut padded examples into chunks of one length each, which so hold little padding."""
    assert source.lengths is not None
    lengths = source.lengths if rows is None else source.lengths[rows]
    for length in np.unique(lengths).tolist():
        places, size = np.flatnonzero(lengths == length), size_at(length)
        for start in range(0, len(places), size):
            yield Chunk(places[start : start + size], int(places[start]))


def chunks_of(source: Source, size: int, rows: Integers | None = None) -> Iterator[Chunk]:
    """Cut a source, or some of its `rows`, into chunks. Out of fold, each has one fold."""
    if not isinstance(source, OutOfFold):
        for start in range(0, max(len(source if rows is None else rows), 1), size):
            yield Chunk(slice(start, start + size), start)
        return
    folds = source.folds if rows is None else source.folds[rows]
    for member in np.unique(folds).tolist():
        places = np.flatnonzero(folds == member)
        for start in range(0, len(places), size):
            yield Chunk(places[start : start + size], int(places[start]), member)


def training_outputs(model: nn.Module, task: Task, batch: Batch) -> Outputs:
    """Run the forward pass of training. It can be traced."""
    if not task.data.folds:
        return call(model, task.feed(batch))
    if not isinstance(model, Bag):
        return call(partial(model, **{FOLD: batch[FOLD]}), task.feed(batch))
    members = enumerate(model.fold_members)
    return {BY_FOLD: [call(each, task.feed(without_fold(batch, at))) for at, each in members]}
