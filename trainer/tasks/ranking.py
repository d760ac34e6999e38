"""How well scores order examples."""

from collections.abc import Callable

import torch
from torch import Tensor

Ranking = Callable[[Tensor, Tensor], Tensor]


def auc(scores: Tensor, positive: Tensor) -> Tensor:
    """The chance that a positive outscores a negative, with a tie counted as half."""
    positives, negatives = scores[positive], scores[~positive].sort().values
    below = torch.searchsorted(negatives, positives)
    not_above = torch.searchsorted(negatives, positives, right=True)
    return (below + not_above).sum().double() / (2 * len(positives) * len(negatives))


def average_precision(scores: Tensor, positive: Tensor) -> Tensor:
    """The mean over the positives of the precision among all that score at least as high."""
    positives = scores[positive].sort().values
    right = len(positives) - torch.searchsorted(positives, positives)
    taken = len(scores) - torch.searchsorted(scores.contiguous().sort().values, positives)
    return (right.double() / taken).mean()


RANKINGS: dict[str, Ranking] = {"auc": auc, "average_precision": average_precision}


def per_class(ranking: Ranking, scores: Tensor, true: Tensor) -> Tensor:
    """For each column of `scores` and of `true`. NaN where it is undefined."""
    return torch.stack(list(map(ranking, scores.unbind(dim=1), true.unbind(dim=1))))
