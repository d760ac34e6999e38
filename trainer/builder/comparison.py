"""What goes with final scores: the baseline, the positive class and the threshold."""

from collections.abc import Mapping
from typing import Any

import torch

from trainer.data.sources import Source
from trainer.engine.evaluate import evaluate
from trainer.tasks import Task
from trainer.tasks.baseline import baseline, naive_baseline
from trainer.tasks.supervised.threshold import THRESHOLD, ThresholdTask


def comparison(
    task: Task,
    classes: list[str] | None,
    splits: Mapping[str, Source | None],
    metrics: Mapping[str, Any],
) -> dict[str, Any]:
    """The summary fields that put scores in context. Without `classes`, they name none."""
    fields = baseline(task, {name: each.arrays for name, each in splits.items() if each}, metrics)
    if task.naive_predictors:
        fields = naive_baseline(task, _naive_scores(task, splits, metrics), metrics)
    if classes and task.positive_class is not None:
        fields["positive_class"] = classes[task.positive_class]
    if classes and task.scoring_note:
        fields["scoring"] = task.scoring_note
    chosen = metrics.get(f"valid/{THRESHOLD}")
    if isinstance(task, ThresholdTask) and (threshold := chosen or task.threshold):
        fields[THRESHOLD] = threshold
    return fields


def _naive_scores(
    task: Task, splits: Mapping[str, Source | None], metrics: Mapping[str, Any]
) -> dict[str, dict[str, Any]]:
    """Score each naive predictor on the splits that the model was scored on."""
    return {
        predictor: {
            f"{split}/{name}": value
            for split, source in splits.items()
            if source and f"{split}/loss" in metrics
            for name, value in evaluate(forward, task, source, torch.device("cpu")).items()
        }
        for predictor, forward in task.naive_predictors.items()
    }
