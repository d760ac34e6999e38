"""The report's ROC, precision-recall and reliability curves, as plain JSON."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainer.tasks.metrics.calibration import binned
from trainer.tasks.metrics.ranking import RANKINGS, by_score

MOST_CLASSES = 6
"""That get a curve each. More share one, of all pairs of an example and a class."""
_MOST_POINTS = 150
_MOST_PAIRS = 2**20


def ranking_curves(
    scores: Tensor, true: Tensor, weights: Tensor | None, classes: Iterable[int]
) -> list[dict[str, Any]]:
    """Trace the curves of some columns of `[examples, classes]`, where they are defined."""
    weights = scores.new_ones(len(scores)) if weights is None else weights
    columns: dict[int | None, tuple[Tensor, ...]]
    if scores.shape[1] <= MOST_CLASSES:
        columns = {at: (scores[:, at], true[:, at], weights) for at in classes}
    else:
        rows = slice(None, None, 1 + scores.numel() // _MOST_PAIRS)
        pairs = scores, true, weights[:, None].expand_as(scores)
        columns = {None: tuple(each[rows].flatten() for each in pairs)}
    curves = []
    for at, column in columns.items():
        hits, misses = (each.flip(0).cumsum(0) for each in by_score(*column))
        if len(hits) and hits[-1] > 0 and misses[-1] > 0:
            hits, misses = hits[hits + misses > 0], misses[hits + misses > 0]
            recall, precision = hits / hits[-1], hits / (hits + misses)
            curves.append(
                {
                    "class": at,
                    "roc": [[0, 0], *_thinned(misses / misses[-1], recall)],
                    "precision_recall": _thinned(recall, precision),
                    **{name: float(ranking(*column)) for name, ranking in RANKINGS.items()},
                }
            )
    return curves


def reliability(probabilities: Tensor, outcomes: Tensor, weights: Tensor | None) -> list[Any]:
    """For each bin that is not empty: its mean probability, its share of outcomes, its weight."""
    sizes, *sums = binned(probabilities, outcomes, weights)
    rows = torch.stack([*(each / sizes for each in sums), sizes / sizes.sum()], dim=1)
    return rows[sizes > 0].round(decimals=4).tolist()


def _thinned(across: Tensor, up: Tensor) -> list[list[float]]:
    """Keep both ends of a curve, and points at even distances along it."""
    points = torch.stack([across, up], dim=1)
    way = points.diff(dim=0, prepend=points[:1]).norm(dim=1).cumsum(0)
    marks = torch.linspace(0, 1, _MOST_POINTS, dtype=way.dtype) * way[-1]
    kept = torch.searchsorted(way, marks).clamp(max=len(way) - 1).unique()
    return points[kept].round(decimals=4).tolist()
