"""`diagnostics.json`: where the result errs on held-out data, in a size that a page can show."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.rundir.files import strict_json, write_text
from trainer.rundir.paths import RunDir
from trainer.tasks.scoring import DIAGNOSTICS

_SAMPLE = 1000
_WORST = 20
_BINS = 41


def set_aside(
    metrics: Mapping[str, Any], run: RunDir, step: int, confidential: bool
) -> dict[str, Any]:
    """The plain metrics. The diagnoses among them go to their file, if the disk takes them."""
    names = [name for name in metrics if name.endswith(f"/{DIAGNOSTICS}")]
    for name in names if confidential else ():
        metrics[name].get("residuals", {}).pop("points", None)  # they hold true labels
    if splits := {name.partition("/")[0]: metrics[name] for name in names if metrics[name]}:
        with contextlib.suppress(OSError):
            content = {"format": 1, "step": step, "splits": splits}
            write_text(run.diagnostics, strict_json(content) + "\n")
    return {name: value for name, value in metrics.items() if name not in names}


def confusion(true: Tensor, predicted: Tensor, class_count: int) -> dict[str, Any]:
    """Only the cells that are not empty, as [true, predicted, count]."""
    cells, counts = (true * class_count + predicted).unique(return_counts=True)
    found = torch.stack([cells // class_count, cells % class_count, counts], dim=1)
    return {"confusion": found.tolist()}


def hits(true: Tensor, predicted: Tensor) -> dict[str, Any]:
    """For each class of a multi-label task: [rightly predicted, true, predicted]."""
    columns = [true & predicted, true, predicted]
    return {"hits": torch.stack([column.sum(dim=0) for column in columns], dim=1).tolist()}


def residuals(errors: Tensor, labels: Tensor) -> dict[str, Any]:
    """An even sample and the worst examples, as [true, predicted], and a histogram."""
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
            "points": [[float(f"{value:.7g}") for value in point] for point in points],
            "reach": reach,
            "counts": errors.histc(_BINS, -reach, reach).long().tolist(),
        }
    }
