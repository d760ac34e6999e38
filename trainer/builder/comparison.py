"""What goes with final scores: the baseline, and the positive class."""

from collections.abc import Mapping
from typing import Any

from trainer.data.sources import Source
from trainer.tasks import Task
from trainer.tasks.baseline import baseline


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
    return fields
