"""Permutation importance: how much worse a score gets when one column is shuffled."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainer.data import Preprocessing
from trainer.data.columns.table import TableFeatures
from trainer.data.folds import OutOfFold
from trainer.data.sources import Arrays, Source
from trainer.data.sources.arrays import ArraySource
from trainer.engine.order import Integers
from trainer.signature import FOLD, INPUTS, ArrayInputs, TokenInputs
from trainer.tasks.base import Task
from trainer.tasks.losses import LOSS
from trainer.tasks.scoring import Scores, summarize

_VALUES_AT_ONCE = 2**23
_ROWS_AT_ONCE = 2**15


class InputColumn(NamedTuple):
    """Inputs that are shuffled together, such as all that one column of a table became."""

    name: str
    field: str
    span: slice | None = None
    """Along the field's second axis. None for all of it."""


def columns_of(fitted: Preprocessing) -> list[InputColumn]:
    """List a table's columns, a vector's places, or several fields. Other data has none."""
    features, fields = fitted.features, fitted.features.fields
    if isinstance(features, TableFeatures):
        return [InputColumn(encoder.column, INPUTS, span) for encoder, span in features.spans()]
    if isinstance(features.inputs, TokenInputs):
        return []
    if len(fields) > 1:
        return [InputColumn(name, name) for name in fields]
    ((name, field),) = fields.items()
    is_vector = isinstance(features.inputs, ArrayInputs) and len(field.shape) == 1
    places = range(field.shape[0] if is_vector else 0)
    return [InputColumn(str(at), name, slice(at, at + 1)) for at in places]


def sample_of(source: Source, most: int, seed: int) -> Arrays:
    """Read a source's examples, or a random sample of them."""
    order = np.random.RandomState(seed).permutation(len(source))
    return source.take(np.sort(order[:most]))


def shuffled_scores(
    score: Callable[[Source], Scores],
    task: Task,
    examples: Arrays,
    columns: list[InputColumn],
    *,
    metric: str,
    repeats: int,
    seed: int,
) -> tuple[float, NDArray[np.float64]]:
    """Compute a metric on the examples as they are, and as `[columns, repeats]` when shuffled.

    `score` gives the rows of a source. An undefined value is NaN.
    """
    count = len(next(iter(examples.values())))
    orders = list(islice(_orders(count, seed), repeats))
    shuffles = [(columns[0], np.arange(count)), *((c, o) for c in columns for o in orders)]
    # Several at a time, so that a small set makes full batches, unless a loss may mix examples.
    size = sum(array.size for array in examples.values())
    step = max(1, min(_VALUES_AT_ONCE // size, _ROWS_AT_ONCE // count))
    step, values = step if task.losses_are_independent else 1, []
    for start in range(0, len(shuffles), step):
        rows, sums = score(_shuffled(examples, shuffles[start : start + step], task))
        rows = rows[:, : 1 + len(sums)] if metric == LOSS else rows
        values += [summarize(task, Scores(own, sums))[metric] for own in rows.split(count)]
    plain, *shuffled = (math.nan if value is None else value for value in values)
    return plain, np.reshape(shuffled, (len(columns), repeats))


def _orders(count: int, seed: int) -> Iterator[Integers]:
    """Yield the orders that scikit-learn gives a column under `random_state=seed`."""
    # `RandomState` is the one generator of NumPy's whose numbers never change.
    chance = np.random.RandomState(np.random.RandomState(seed).randint(2**31))
    shuffle, order = np.arange(count), np.arange(count)
    while True:
        chance.shuffle(shuffle)
        yield (order := order[shuffle])


def _shuffled(examples: Arrays, shuffles: list[tuple[InputColumn, Integers]], task: Task) -> Source:
    """The examples once for each shuffle, end to end."""
    copies = {name: np.stack([array] * len(shuffles)) for name, array in examples.items()}
    for at, (column, order) in enumerate(shuffles):
        span: Any = ... if column.span is None else column.span
        copies[column.field][at, :, span] = examples[column.field][order, span]
    arrays = {name: each.reshape(-1, *each.shape[2:]) for name, each in copies.items()}
    source = ArraySource(arrays, np.arange(len(shuffles) * len(shuffles[0][1])))
    return OutOfFold(source, arrays[FOLD]) if task.data.folds and FOLD in arrays else source
