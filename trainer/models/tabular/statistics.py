"""Target statistics: the mean label of each category, by which a tree can split many at once."""

import numpy as np

from trainer.models.tabular.labelled import Array, Labelled

_PRIOR_RANGE = (0.3, 100.0)
"""In examples."""


def target_statistics(
    codes: Array, size: int, examples: Labelled, fold: int, outputs: int
) -> tuple[Array, Array]:
    """For the model of one fold: a table by category, and each example's own statistics.

    The table leaves out that fold. An example's statistics also leave out its own, so they never
    tell its label. Both are shrunk towards the mean, the more the less the categories differ.
    """
    weights = (examples.weights * (examples.folds != fold)).astype(np.float64)
    total = weights.sum() + 1e-9
    targets = examples.targets[:outputs]
    centred = targets - (targets * weights).sum(axis=1, keepdims=True) / total
    parts = np.vstack([weights, centred * weights])
    sums = np.array([np.bincount(codes, part, size) for part in parts])
    _, cells = np.unique(examples.folds.astype(np.int64) * size + codes, return_inverse=True)
    rest = sums[:, codes] - np.array([np.bincount(cells, part)[cells] for part in parts])

    # A one-way analysis of variance gives the weight of the prior.
    seen = sums[0] > 0
    between = (np.square(sums[1:, seen]) / sums[0, seen]).sum()
    within = ((np.square(centred) * weights).sum() - between) / max(total - seen.sum(), 1)
    prior = np.clip(within * total / max(between - seen.sum() * within, 1e-9), *_PRIOR_RANGE)
    table, own = (each[1:] / (each[0] + prior) for each in (sums, rest))
    return table.T.astype(np.float32), own.astype(np.float32)
