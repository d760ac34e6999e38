"""Means over examples that may have weights, and the examples that stand out."""

from torch import Tensor

_WORST = 10


def mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Average along the first axis, in float64."""
    values = values.double()
    return values.mean(dim=0) if weights is None else weights @ values / weights.sum()


def worst_rows(sizes: Tensor, weights: Tensor | None) -> list[int]:
    """List the rows of the largest errors, the largest first. One that weighs 0 is none."""
    sizes = sizes if weights is None else sizes * (weights > 0)
    rows = sizes.argsort(descending=True, stable=True)[:_WORST]
    return rows[sizes[rows] > 0].tolist()
