"""Means over examples that may have weights."""

from torch import Tensor


def mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Average along the first axis, in float64."""
    values = values.double()
    return values.mean(dim=0) if weights is None else weights @ values / weights.sum()
