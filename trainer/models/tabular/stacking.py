"""Finds the weights with which several models' outputs are best added up."""

import numpy as np

from trainer.models.tabular.labelled import Array, Labelled, curvatures_of, losses_of, means_of

_PULL = 8.0
"""Towards equal weights, in log likelihood. A few hundred rows would otherwise decide too much."""
_PULL_OF_SUM = 400.0
"""Towards a sum of 1, for numbers. For classes it is free, and calibrates the probabilities."""
_STEPS, _HALVINGS = 8, 10
_LEAST_GAIN = 0.05


def stacking_weights(outputs: Array, examples: Labelled, folds: int) -> Array:
    """Weigh `outputs`, `[models, outputs, examples]` from out of fold: `[folds, models]`.

    A fold's weights are fitted to the examples of the other folds.
    """
    outputs = outputs.astype(np.float64)
    return np.array([_fit(outputs, examples, own) for own in examples.weights_by_fold(folds)])


def _fit(outputs: Array, examples: Labelled, weights: Array) -> Array:
    """Newton's method, with no weight below zero."""
    task, targets, count = examples.task, examples.targets, len(outputs)
    found = equal = np.full(count, 1 / count)
    pull = _PULL * np.eye(count)
    if task == "regression":
        pull += _PULL_OF_SUM
        least = min((np.square(each - targets) * weights).sum() for each in outputs)
        weights = weights * (len(targets) * weights.sum() / (least + 1e-12))  # over the variance
    else:
        # As in Platt's scaling: with no error in n rows, about one in n is still to be expected.
        doubt = 1 / (weights.sum() + 2)
        classes = len(targets) if task == "classification" else 2
        targets = targets + doubt * (1 - classes * targets) / (classes - 1 or 1)

    def attempt(mix: Array) -> tuple[float, Array]:
        summed = np.einsum("m,mcn->cn", mix, outputs)
        loss = (losses_of(task, summed, targets) * weights).sum()
        return float(loss + (mix - equal) @ pull @ (mix - equal) / 2), summed

    loss, summed = attempt(found)
    for _ in range(_STEPS if np.isfinite(loss) else 0):
        means = means_of(task, summed)
        gradient = np.einsum("mcn,cn->m", outputs, (means - targets) * weights)
        centred, curvatures = outputs, curvatures_of(task, means)
        if task == "classification":
            centred, curvatures = outputs - (outputs * means).sum(axis=1, keepdims=True), means
        hessian = np.einsum("mcn,lcn->ml", centred * (curvatures * weights), centred) + pull
        step = _nonnegative(hessian, hessian @ found - gradient - pull @ (found - equal)) - found
        if step @ hessian @ step < 2 * _LEAST_GAIN:
            break
        for _ in range(_HALVINGS):
            if (tried := attempt(found + step))[0] < loss:
                found, (loss, summed) = found + step, tried
                break
            step /= 2
    return found


def _nonnegative(matrix: Array, right: Array) -> Array:
    """Solve a linear system, leaving out the most negative unknown until none is."""
    free = np.ones(len(right), np.bool_)
    while True:
        solution = np.zeros(len(right))
        solution[free] = np.linalg.solve(matrix[np.ix_(free, free)], right[free])
        if not solution.min() < 0:
            return solution
        free[solution.argmin()] = False
