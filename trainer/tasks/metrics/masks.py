"""The overlap of predicted and true masks, and the distances between their outlines.

A picture is reduced to a row of numbers for each class. A class that is in neither of its two masks
does not count for that picture.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.signature import UNLABELLED

Classes = NDArray[np.uint8]
"""The class of each pixel."""

DISTANCES = ("hausdorff", "hausdorff_95", "surface_distance", "rms_surface_distance")
_BY_CLASS = ("dice", "iou", "dice_pooled", "iou_pooled", *DISTANCES)
NAMES = (*_BY_CLASS, "accuracy", *(f"{name}_per_class" for name in _BY_CLASS))

_COUNTS = 3


def mask_columns(
    predicted: Classes, true: Classes, classes: int, with_distances: Sequence[int]
) -> NDArray[np.float64]:
    """For each class: its right, true and predicted pixels, and then the `DISTANCES` if any."""
    predicted = np.where(true == UNLABELLED, true, predicted)
    columns = np.zeros((classes, _COUNTS + len(DISTANCES) * bool(with_distances)))
    for at, pixels in enumerate((true[true == predicted], true, predicted)):
        columns[:, at] = np.bincount(pixels.ravel(), minlength=classes)[:classes]
    for at in with_distances:
        if columns[at, 1:_COUNTS].all():
            columns[at, _COUNTS:] = _distances(predicted == at, true == at)
        elif columns[at].any():
            # There is nothing to measure to. A class that is missed must not score better.
            columns[at, _COUNTS:] = math.hypot(*true.shape)
    return columns


def outline(region: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The pixels of a region that have one outside it, or the picture's edge, as a neighbour."""
    around = np.pad(region, 1)
    inside = around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:]
    return np.asarray(region & ~inside)


def _distances(predicted: NDArray[np.bool_], true: NDArray[np.bool_]) -> list[float]:
    from scipy.spatial import KDTree

    ours, theirs = (np.argwhere(outline(region)) for region in (predicted, true))
    ways = [KDTree(to).query(start)[0] for start, to in ((ours, theirs), (theirs, ours))]
    return [
        max(way.max() for way in ways),
        max(np.percentile(way, 95) for way in ways),
        sum(way.mean() for way in ways) / 2,
        math.sqrt(sum(np.square(way).mean() for way in ways) / 2),
    ]


class MaskScores:
    """The metrics of a split, from `[pictures, classes, columns]`. What is undefined is NaN."""

    def __init__(self, columns: Tensor, weights: Tensor | None, counted: Sequence[int]) -> None:
        """`counted` are the classes that a mean is taken over."""
        self._columns, self._counted = columns, list(counted)
        self._weights = (columns.new_ones(len(columns)) if weights is None else weights)[:, None]
        self._present = columns[..., 1:_COUNTS].any(dim=2)
        self.totals = (columns[..., :_COUNTS] * self._weights[..., None]).sum(dim=0)
        """For each class, its right, true and predicted pixels."""

    def measure(self, name: str) -> Any:
        if name == "accuracy":
            return self.totals[:, 0].sum() / self.totals[:, 1].sum()
        by_class = self.by_class(name.removesuffix("_per_class"))
        return by_class if name.endswith("_per_class") else by_class[self._counted].nanmean()

    def by_class(self, name: str) -> Tensor:
        if name.endswith("_pooled"):
            return _overlap(name.removesuffix("_pooled"), self.totals)
        weights = self._weights * self._present
        return (self._each(name).nan_to_num() * weights).sum(dim=0) / weights.sum(dim=0)

    def by_picture(self, name: str) -> Tensor:
        return self._each(name)[:, self._counted].nanmean(dim=1)

    def _each(self, name: str) -> Tensor:
        if name not in DISTANCES:
            return _overlap(name, self._columns)
        return self._columns[..., _COUNTS + DISTANCES.index(name)].where(self._present, torch.nan)


def _overlap(name: str, counts: Tensor) -> Tensor:
    right, both = counts[..., 0], counts[..., 1] + counts[..., 2]
    return 2 * right / both if name == "dice" else right / (both - right)
