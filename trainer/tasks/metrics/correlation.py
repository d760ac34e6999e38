"""Correlations of two vectors. Each is NaN where one of them is constant."""

import torch
from torch import Tensor

from trainer.tasks.metrics.means import mean


def pearson(one: Tensor, other: Tensor, weights: Tensor) -> Tensor:
    counted = weights > 0
    if not all((each[counted] != each[counted][:1]).any() for each in (one, other)):
        return one.new_tensor(torch.nan)  # and not the correlation of rounding errors
    one, other = one - mean(one, weights), other - mean(other, weights)
    spread = mean(one.square(), weights) * mean(other.square(), weights)
    return mean(one * other, weights) / spread.sqrt()


def spearman(one: Tensor, other: Tensor, weights: Tensor) -> Tensor:
    """The correlation of the ranks. Ties share their mean rank, and a weight counts as copies."""
    return pearson(_ranks(one, weights), _ranks(other, weights), weights)


def _ranks(values: Tensor, weights: Tensor) -> Tensor:
    _, places = values.unique(return_inverse=True)
    tied = places.bincount(weights)
    return torch.where(values.isfinite(), (tied.cumsum(0) - tied / 2)[places], torch.nan)


CORRELATIONS = {"spearman": spearman, "pearson": pearson}
