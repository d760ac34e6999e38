"""Metrics of a confusion matrix, or of a stack of them. Each has a row for each true class."""

import torch
from torch import Tensor

from trainer.tasks.metrics.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts

NAMES = ("accuracy", "balanced_accuracy", "mcc", *MEANS)
"""Those that are one number."""


def of_confusion(name: str, cells: Tensor, positive: int | None = None) -> Tensor:
    """Compute a metric from `[..., classes, classes]`."""
    counts = Counts(cells.diagonal(dim1=-2, dim2=-1), cells.sum(dim=-1), cells.sum(dim=-2))
    if name == "accuracy":
        return counts.right.double().sum(dim=-1) / counts.true.sum(dim=-1)
    if name == "balanced_accuracy":
        return (counts.right.double() / counts.true).nanmean(dim=-1)
    if name == "mcc":
        return _matthews(counts)
    if name in RECALL_WEIGHTS and positive is not None:
        counts = counts.of(positive)
    return (MEANS | PER_CLASS)[name](counts)


def _matthews(counts: Counts) -> Tensor:
    """The correlation of true and predicted classes. It is 0 if either never varies."""
    true, predicted = counts.true.double(), counts.predicted.double()
    covariance = counts.right.sum(dim=-1) * true.sum(dim=-1) - (true * predicted).sum(dim=-1)
    first, second = ((each * (each.sum(-1, True) - each)).sum(-1) for each in (true, predicted))
    return torch.where(first * second > 0, covariance / (first * second).sqrt(), 0)
