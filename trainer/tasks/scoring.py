"""Turns a model's outputs into a split's metrics, in a way that no batching can change."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.runtime.calling import Outputs, map_tensors
from trainer.tasks.base import Batch, Task
from trainer.tasks.losses import LOSS, LossShapeError, example_losses

DIAGNOSTICS = "diagnostics"


class MetricWarning(UserWarning):
    """A user's metric was undefined for the predictions, and is logged as null."""


class Scores(NamedTuple):
    """A row of float64 for each example: its count, its sums, and what `Task.score` gave."""

    rows: Tensor
    sums: Sequence[str]
    """The names of the columns after the count."""


def score_batch(task: Task, outputs: Outputs, batch: Batch) -> Scores:
    """Reduce one batch's outputs to its rows."""

    def converted(output: Tensor) -> Tensor:
        wanted = torch.promote_types(output.dtype, task.score_dtype)
        return output.to(wanted) if output.is_floating_point() else output

    outputs = map_tensors(converted, outputs)
    losses = example_losses(task, outputs, batch)
    sums = {LOSS: losses.sums, **losses.terms}
    columns = [column[:, None] for column in (losses.counts, *sums.values())]
    if (own := task.score(outputs, batch)) is not None:
        if not isinstance(own, Tensor) or own.shape[:1] != losses.sums.shape:
            size = len(losses.sums)
            found = list(own.shape) if isinstance(own, Tensor) else type(own)
            raise LossShapeError(f"score must give a row for each of {size} examples, not {found}.")
        columns.append(own.reshape(len(own), -1))
    return Scores(torch.cat([column.double() for column in columns], dim=1), list(sums))


def summarize(task: Task, scores: Scores, diagnosed: bool = False) -> dict[str, Any]:
    """Compute the metrics of all of a split's rows, as strict JSON."""
    first = 1 + len(scores.sums)
    count, *totals = scores.rows[:, :first].sum(dim=0)
    metrics: dict[str, Any] = {n: t / count for n, t in zip(scores.sums, totals, strict=True)}
    if (rows := scores.rows[:, first:]).shape[1]:
        own = task.metrics(rows).items()
        metrics |= {name: value for name, value in own if name != LOSS or task.compares_examples}
    metrics = {name: as_json(value) for name, value in metrics.items()}
    return metrics | {DIAGNOSTICS: task.diagnose(rows)} if diagnosed else metrics


def as_json(value: Any) -> Any:
    """Convert to a number or nested lists of them, with None for what is not finite."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if value is None or not math.isfinite(value) else value
