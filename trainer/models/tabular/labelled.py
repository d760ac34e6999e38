"""Training rows as arrays, and the usual losses, for the parts that are fitted without autograd."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TASKS = ("regression", "classification", "multilabel")


@dataclass(frozen=True)
class Labelled:
    """Examples with their labels. Outputs and targets here are `[outputs, ..., examples]`."""

    task: str
    inputs: Array
    targets: Array
    """A class is one-hot."""
    weights: Array
    """They average 1."""
    folds: Array

    def weights_by_fold(self, count: int) -> Array:
        """For each fold's model, the examples' weights: 0 for those of that fold."""
        weights: Array = self.weights * (self.folds != np.arange(count)[:, None])
        return weights


def means_of(task: str, outputs: Array) -> Array:
    """The expected targets: the outputs themselves, or probabilities."""
    if task == "regression":
        return outputs
    if task == "multilabel":
        means: Array = 0.5 + 0.5 * np.tanh(outputs / 2)
    else:
        means = np.exp(outputs - outputs.max(axis=0))
        means /= means.sum(axis=0)
    return means


def outputs_for(task: str, means: Array) -> Array:
    """Invert `means_of`."""
    if task == "regression":
        return means
    means = means.clip(1e-6, 1 - 1e-6)
    outputs: Array = np.log(means / (1 - means) if task == "multilabel" else means)
    return outputs


def losses_of(task: str, outputs: Array, targets: Array) -> Array:
    """Each example's cross-entropy, or half its squared error."""
    if task == "regression":
        each = np.square(outputs - targets) / 2
    elif task == "multilabel":
        each = np.logaddexp(0, outputs) - targets * outputs
    else:
        outputs = outputs - outputs.max(axis=0)
        each = targets * (np.log(np.exp(outputs).sum(axis=0)) - outputs)
    losses: Array = each.sum(axis=0)
    return losses


def curvatures_of(task: str, means: Array) -> Array:
    """The loss's second derivative by each output."""
    return np.ones_like(means) if task == "regression" else means * (1 - means)
