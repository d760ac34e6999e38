"""Finds the next split of a symmetric tree from histograms, for all folds at once."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from trainer.models.tabular.labelled import Array

PENALTY = 3.0
"""On a leaf's squared value, in examples."""

_COARSE = 16
"""Bins in a step of the first search. The second tries each bin around what that found."""
_MOST_SHIFT = 8
_BINS = 256 - _MOST_SHIFT
# A weight and a gradient travel as one float64, so that one pass sums both.
_UNIT, _STEPS = 2.0**22, 64


class Split(NamedTuple):
    """For each fold. A row goes right if its bin in the column is above the threshold."""

    column: Array
    threshold: Array
    gain: Array


def binned(values: Array) -> tuple[Array, Array]:
    """Each value's bin, and for each of the 256 bins the value above which the later ones begin."""
    levels = np.unique(values)
    if len(levels) > _BINS:
        levels = np.unique(np.quantile(values, np.linspace(0, 1, _BINS), method="nearest"))
    between = levels[:-1] + np.diff(levels) / 2
    # Few values are spread over all the bins, so that the coarse search tells them apart.
    bins = np.arange(len(levels)) * (_BINS - 1) // max(len(levels) - 1, 1)
    edges = np.append(between, np.finfo(np.float32).max)
    return (
        bins.astype(np.uint8)[np.searchsorted(between, values)],
        edges[np.searchsorted(bins, np.arange(256), side="right") - 1],
    )


def packed(gradients: Array, weights: Array) -> Array:
    """Join the two, with the gradients scaled so that noise gains about 1 for each leaf."""
    spread = np.sqrt(np.square(gradients).sum(axis=1) / (weights.sum(axis=1) + 1e-12))
    steps = np.rint(weights.astype(np.float64) * _STEPS)
    both: Array = steps * _UNIT + gradients / (spread[:, None] + 1e-12)
    return both


def best_split(bins: Array, leaves: Array, count: int, rows: Array, random: Generator) -> Split:
    """Choose among `bins`, `[folds, columns, rows]`, for `packed` rows that lie in `count` leaves.

    Noise on the gains makes the trees differ, and their sum smoother.
    """
    folds, columns, _ = bins.shape
    each = np.arange(folds)
    shift = int(random.integers(_MOST_SHIFT + 1))
    gains = _gains((bins + np.uint8(shift)) // _COARSE, 256 // _COARSE, leaves, count, rows)
    noise = np.sqrt(2 * count) * random.normal(size=(len(gains), 1, columns))
    noisy = (gains + noise * (gains != 0)).transpose(1, 0, 2).reshape(folds, -1)
    step, column = np.divmod(noisy.argmax(axis=1), columns)

    lowest = (step + 1) * _COARSE - shift - 1 - _COARSE // 2
    near = (bins[each, column] - lowest[:, None]).clip(0, _COARSE + 1)
    fine = _gains(near[:, None], _COARSE + 2, leaves, count, rows)[..., 0]
    threshold = lowest + (fine + 0.5 * random.normal(size=(len(fine), 1))).argmax(axis=0)
    return Split(column, threshold.clip(0, 255), gains[step, each, column] - count)


def _gains(bins: Array, size: int, leaves: Array, count: int, rows: Array) -> Array:
    """The fall in loss by a split after each bin, `[size - 1, folds, columns]`."""
    folds, columns, _ = bins.shape
    cells = bins.astype(np.intp)
    cells *= count * folds * columns
    cells += ((leaves * folds + np.arange(folds)[:, None]) * columns)[:, None]
    cells += np.arange(columns)[:, None]
    repeated = np.broadcast_to(rows[:, None], cells.shape).ravel()
    sums = np.bincount(cells.ravel(), repeated, size * count * folds * columns).reshape(size, -1)
    for at in range(1, size):  # several times as fast as `cumsum` along this axis
        sums[at] += sums[at - 1]
    steps = np.rint(sums * (1 / _UNIT))
    left, weights = (sums - steps * _UNIT).astype(np.float32), steps.astype(np.float32) / _STEPS
    scores = np.square(left) / (weights + PENALTY)
    scores += np.square(left[-1] - left) / (weights[-1] + PENALTY - weights)
    scores = scores.reshape(size, count, folds, columns).sum(axis=1)
    gains: Array = scores[:-1] - scores[-1]
    return gains
