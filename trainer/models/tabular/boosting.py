"""Gradient boosting of symmetric trees, in which all the nodes of a level share one split.

It is plain numpy with no matrix product, so it starts no thread and its bits are the same anywhere
that the library's are.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from trainer.models.tabular.labelled import (
    Array,
    Labelled,
    curvatures_of,
    losses_of,
    means_of,
    outputs_for,
)
from trainer.models.tabular.splits import PENALTY, best_split, packed

DEPTH = 6
LEAVES = 2**DEPTH

_RATES = (0.05, 0.35)
"""Of the first tree and the last. Noisy labels stop early, and clean ones get far."""
_PATIENCE = 40
_COLUMN_SHARE, _MOST_COLUMNS = 0.6, 12
_ROW_SHARE = 0.6
_SAMPLED_ROWS = ((5000, 2000), (15_000, 6000), (100_000, 16_000))
"""Of so many examples, a tree chooses its splits by at most so many. It is linear in between."""


class Forest(NamedTuple):
    """The trees of each fold, which is the first axis of all but `scored`."""

    columns: Array
    thresholds: Array
    leaves: Array
    """`[folds, 2, trees, leaves, outputs]`: fitted without the fold's rows, and then with them."""
    gains: Array
    """By column."""
    scored: Array
    """Each example's outputs by the trees of its own fold."""


def boost(bins: Array, examples: Labelled, most: int, random: Generator) -> Forest:
    """Grow up to `most` trees for each fold, on its own `bins` of `[folds, columns, examples]`."""
    task, targets, (folds, width, size) = examples.task, examples.targets, bins.shape
    weights = examples.weights_by_fold(folds)
    weights = np.stack([weights, np.broadcast_to(examples.weights, weights.shape)], axis=1)
    targets, each = targets[:, None, None], np.arange(folds)
    unseen = 0 if task == "regression" else 0.5  # so that no class is ruled out
    means = ((targets * weights).sum(axis=3) + unseen) / (weights.sum(axis=2) + 1)
    start = outputs_for(task, means).astype(np.float32)
    outputs = np.repeat(start[..., None], size, axis=3)

    columns, thresholds = np.zeros((2, folds, most, DEPTH), np.int64)
    leaves = np.zeros((folds, 2, most, LEAVES, len(targets)), np.float32)
    gains, found = np.zeros((folds, most, DEPTH)), np.zeros((folds, width))
    own = examples.folds * 2 * size + np.arange(size)
    scored, losses = outputs.reshape(len(targets), -1).take(own, axis=1), []
    least, best = math.inf, 0
    for tree in range(most):
        means = means_of(task, outputs)
        gradients, curvatures = (targets - means) * weights, curvatures_of(task, means) * weights
        grown = _grow(bins, gradients[:, :, 0], curvatures[:, :, 0], task, found, random)
        columns[:, tree], thresholds[:, tree], gains[:, tree], reached = grown
        cells = reached[:, None] + LEAVES * np.arange(2 * folds).reshape(folds, 2, 1)
        values = _leaf_values(task, cells.ravel(), gradients, curvatures)
        values *= _RATES[0] + (_RATES[1] - _RATES[0]) * tree / most
        outputs += values.take(cells, axis=1)
        leaves[:, :, tree] = values.T.reshape(folds, 2, LEAVES, -1)

        now = outputs.reshape(len(targets), -1).take(own, axis=1)
        each_loss = losses_of(task, now, examples.targets) * examples.weights
        losses.append(np.bincount(examples.folds, each_loss, folds))
        if losses[-1].sum() < least:
            least, best, scored = losses[-1].sum(), tree, now
        if tree - best >= _PATIENCE:
            break

    # Each fold keeps as many trees as did best in the other folds.
    by_fold = np.array(losses)
    last = (by_fold.sum(axis=1, keepdims=True) - by_fold).argmin(axis=0)
    kept = np.arange(most) <= last[:, None]
    leaves *= kept[:, None, :, None, None]
    leaves[:, :, 0] += start.transpose(1, 2, 0)[:, :, None]
    found = np.zeros((folds, width))
    np.add.at(found, (each[:, None, None], columns), gains * kept[..., None])
    return Forest(columns, thresholds, leaves, found, scored)


def _grow(
    bins: Array, gradients: Array, curvatures: Array, task: str, found: Array, random: Generator
) -> tuple[Array, Array, Array, Array]:
    """One tree for each fold: its columns, thresholds and gains, and each example's leaf.

    Each level looks at a sample of the columns, which favours those with a gain in `found`.
    """
    (folds, width, size), outputs = bins.shape, len(gradients)
    each = np.arange(folds)
    tried = min(_MOST_COLUMNS, width, max(2, math.ceil(_COLUMN_SHARE * width)))
    count = int(min(math.ceil(_ROW_SHARE * size), np.interp(size, *np.transpose(_SAMPLED_ROWS))))
    rows = np.sort(random.choice(size, count, replace=False, shuffle=False))
    gradients = gradients.take(rows, axis=2)
    weights = curvatures.take(rows, axis=2).mean(axis=0) * (1 if task == "regression" else 4)
    reached, levels = np.zeros((folds, size), np.uint8), []
    for level in range(DEPTH):
        if level == 0 or outputs > 1 + (task == "classification"):
            # Several outputs cost as much as one, as a level serves one random mixture of them.
            mixture = random.normal(size=(outputs, 1, 1))
            sample = packed((gradients * mixture).sum(axis=0), weights)
        chances = 1 / width + found / (found.sum(axis=1, keepdims=True) + 1e-9)
        order = np.argsort(random.exponential(size=width) / chances, axis=1, kind="stable")
        chosen = order[:, :tried]
        leaves = reached.take(rows, axis=1).astype(np.intp)
        candidates = bins[each[:, None], chosen].take(rows, axis=2)
        split = best_split(candidates, leaves, 2**level, sample, random)
        column, gain = chosen[each, split.column], split.gain.clip(min=0)
        found[each, column] += gain
        reached = 2 * reached + (bins[each, column] > split.threshold.astype(np.uint8)[:, None])
        levels.append((column, split.threshold, gain))
    columns, thresholds, gains = (np.stack(part, axis=1) for part in zip(*levels, strict=True))
    return columns, thresholds, gains, reached


def _leaf_values(task: str, cells: Array, gradients: Array, curvatures: Array) -> Array:
    """Newton's step for each output and leaf."""
    outputs, size = len(gradients), LEAVES * math.prod(gradients.shape[1:3])
    sums, weights = (
        np.array([np.bincount(cells, one.ravel(), size) for one in part], np.float32)
        for part in (gradients, curvatures)
    )
    values: Array = sums / (weights + (PENALTY if task == "regression" else PENALTY / 3))
    # The outputs of a softmax all move at once, and only their differences count.
    return values * (1 - 1 / outputs) if task == "classification" else values
