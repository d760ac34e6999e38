"""How well probabilities agree with what happens."""

import torch
from torch import Tensor

CALIBRATION = ("brier", "ece")
_BINS = 10


def binned(probabilities: Tensor, outcomes: Tensor, weights: Tensor | None) -> Tensor:
    """Sum the weights, probabilities and outcomes in bins of equal width, as three rows."""
    edges = torch.arange(1, _BINS, dtype=torch.float64) / _BINS
    bins = torch.bucketize(probabilities.contiguous(), edges)
    weights = torch.ones_like(probabilities) if weights is None else weights
    sums = (bins.bincount(weights * each, _BINS) for each in (1, probabilities, outcomes))
    return torch.stack(list(sums))


def calibration_error(probabilities: Tensor, outcomes: Tensor, weights: Tensor | None) -> Tensor:
    """The mean distance between a bin's probability and its share of outcomes, by its weight."""
    sizes, expected, observed = binned(probabilities, outcomes, weights).unbind()
    return (expected - observed).abs().sum() / sizes.sum()
