"""Metrics of predicted numbers, from `[examples, places]` of errors and of labels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trainer.tasks.metrics.means import mean, worst_rows

_SAMPLE = 1000
_WORST = 20
_BINS = 41


def _r2(errors: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
    """The mean over the places of the target, leaving out those where it never varies."""
    spread = mean((labels - mean(labels, weights)).square(), weights)
    counted = labels if weights is None else labels[weights > 0]
    varies = (counted != counted[:1]).any(dim=0)
    return (1 - mean(errors.square(), weights) / spread)[varies].mean()


METRICS: dict[str, Callable[[Tensor, Tensor, Tensor | None], Tensor]] = {
    "mae": lambda errors, _, weights: mean(errors.abs(), weights).mean(),
    "mse": lambda errors, _, weights: mean(errors.square(), weights).mean(),
    "rmse": lambda errors, _, weights: mean(errors.square(), weights).mean().sqrt(),
    "r2": _r2,
}


def worst(errors: Tensor, labels: Tensor, weights: Tensor) -> list[dict[str, Any]]:
    """List the examples with the largest errors, each at the place where its error is largest."""
    sizes, places = errors.abs().nan_to_num(0, 0).max(dim=1, keepdim=True)
    true, predicted = (each.gather(1, places)[:, 0] for each in (labels, labels + errors))
    return [
        {"row": row, "true": _rounded(true[row]), "predicted": _rounded(predicted[row])}
        for row in worst_rows(sizes[:, 0], weights)
    ]


def _rounded(value: Tensor | float) -> float:
    return float(f"{float(value):.7g}")


def residuals(errors: Tensor, labels: Tensor) -> dict[str, Any]:
    """Give an even sample and the worst examples, as [true, predicted], and a histogram."""
    finite = errors.isfinite()
    errors, labels = errors[finite], labels[finite]
    if not (count := len(errors)):
        return {}
    sizes, by_size = errors.abs().sort(stable=True)
    sample = torch.arange(min(count, _SAMPLE)) * count // min(count, _SAMPLE)
    rows = torch.cat([sample, by_size[-_WORST:]]).unique()
    points = torch.stack([labels, labels + errors], dim=1)[rows].tolist()
    # A few wild errors would squeeze all the others into one bar.
    reach = sizes[count * 99 // 100].item() or 1.0
    return {
        "residuals": {
            "examples": count,
            "points": [list(map(_rounded, point)) for point in points],
            "reach": reach,
            "counts": errors.histc(_BINS, -reach, reach).long().tolist(),
        }
    }
