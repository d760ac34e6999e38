"""Warns of a column that gives the label away."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Indices
from trainer.data.columns.base import Encoded
from trainer.data.columns.table import TableFeatures
from trainer.wording import quoted

_MOST_ROWS = 10_000
_MOST_VALUES = 2**23
_FEWEST_ROWS = 200
_MOST_CLASSES_TRIED = 8
_FEWEST_CHANCES = 15
_UNEXPLAINED = 0.01


def rows_to_search(rows: Indices, width: int) -> Indices:
    """Sample `rows` in random order: in a file sorted by label, any neighbours would agree."""
    count = min(len(rows), _MOST_ROWS, max(_FEWEST_ROWS, _MOST_VALUES // width))
    return np.random.default_rng(0).choice(rows, count, replace=False)


def find_leaks(features: TableFeatures, inputs: Encoded, targets: NDArray[Any]) -> Iterator[str]:
    """Warn of each column by which, once sorted, each row's label is like its neighbour's."""
    if len(features.encoders) < 2:
        return
    numeric = targets.dtype.kind == "f"
    if numeric:  # ranks, so that a few extreme labels do not decide
        targets = np.searchsorted(np.sort(targets), targets).astype(np.float64)
    labels = list(targets.reshape(len(targets), -1).T)
    labels = sorted(labels, key=lambda label: -label.std())[:_MOST_CLASSES_TRIED]
    for encoder, span in features.spans():
        views = encoder.leak_views(inputs[:, span])
        if any(_tells(view, label, numeric) for view in views for label in labels):
            yield (
                f"Column {quoted(encoder.column)} alone gives the label away in nearly every row. "
                "If it will not be known when you predict, list it in data.ignore."
            )


def _tells(values: NDArray[Any], label: NDArray[Any], numeric: bool) -> bool:
    order = np.argsort(values, kind="stable")
    steps = np.diff(label[order].astype(np.float64))
    if numeric:
        misses, by_chance = np.square(steps), 2 * label.var()
    else:
        shares = np.bincount(label) / len(label)
        misses, by_chance = steps != 0, 1 - np.square(shares).sum()
    tied = np.diff(values[order]) == 0
    if tied.mean() > 0.5:
        # Few values, which need have no order: only rows with the same one are neighbours.
        misses, excused = misses[tied], 0
    else:
        excused = 0 if numeric else int(np.count_nonzero(shares)) - 1  # a change between classes
    chances = len(misses) * (float(by_chance > 0) if numeric else by_chance) - excused
    unexplained = misses.sum() - excused
    return bool(
        chances >= _FEWEST_CHANCES * max(1, excused) ** 0.5
        and unexplained <= _UNEXPLAINED * len(misses) * by_chance
    )
