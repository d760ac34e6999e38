"""What goes with final scores: the baseline, the positive class and the threshold."""

from collections.abc import Mapping
from typing import Any

from trainer.data.sources import Source
from trainer.tasks import Task
from trainer.tasks.baseline import baseline
from trainer.tasks.supervised.threshold import THRESHOLD, ThresholdTask


def comparison(
    task: Task,
    classes: list[str] | None,
    splits: Mapping[str, Source | None],
    metrics: Mapping[str, Any],
) -> dict[str, Any]:
    """The summary fields that put scores in context. Without `classes`, they name none."""
    fields = baseline(task, {name: each.arrays for name, each in splits.items() if each}, metrics)
    if classes and task.positive_class is not None:
        fields["positive_class"] = classes[task.positive_class]
    if classes and task.scoring_note:
        fields["scoring"] = task.scoring_note
    chosen = metrics.get(f"valid/{THRESHOLD}")
    if isinstance(task, ThresholdTask) and (threshold := chosen or task.threshold):
        fields[THRESHOLD] = threshold
    return fields
