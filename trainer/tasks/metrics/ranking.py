"""Metrics of how well scores order examples."""

from collections.abc import Callable

import torch
from torch import Tensor

Ranking = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes each example's score, whether it is positive, and its weight."""


def auc(scores: Tensor, positive: Tensor, weights: Tensor) -> Tensor:
    """The chance that a positive outscores a negative, with a tie counted as half."""
    positives, negatives = by_score(scores, positive, weights)
    below = negatives.cumsum(0) - negatives / 2
    return positives @ below / (positives.sum() * negatives.sum())


def average_precision(scores: Tensor, positive: Tensor, weights: Tensor) -> Tensor:
    """The mean over the positives of the precision among all that score at least as high."""
    positives, negatives = (each.flip(0) for each in by_score(scores, positive, weights))
    precision = (positives.cumsum(0) / (positives + negatives).cumsum(0)).nan_to_num(0.0)
    return positives @ precision / positives.sum()


RANKINGS: dict[str, Ranking] = {"auc": auc, "average_precision": average_precision}
RANKINGS_PER_CLASS = {f"{name}_per_class": ranking for name, ranking in RANKINGS.items()}


def per_class(name: str, scores: Tensor, true: Tensor, weights: Tensor | None) -> Tensor:
    """Compute a metric for each column of `scores` and of `true`. NaN where it is undefined."""
    ranking = (RANKINGS | RANKINGS_PER_CLASS)[name]
    weights = scores.new_ones(len(scores)) if weights is None else weights
    columns = zip(scores.unbind(dim=1), true.unbind(dim=1), strict=True)
    return torch.stack([ranking(*column, weights) for column in columns])


def by_score(scores: Tensor, positive: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weight of the positives and of the negatives at each distinct score, ascending."""
    _, places = scores.unique(return_inverse=True)
    positives, negatives = (places.bincount(weights * side) for side in (positive, ~positive))
    return positives.double(), negatives.double()
