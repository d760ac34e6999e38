"""What goes with final scores: the baseline, and the positive class."""

from collections.abc import Mapping
from typing import Any

from trainer.data import Split
from trainer.tasks import Task
from trainer.tasks.baseline import baseline
from trainer.tasks.classification import OF_POSITIVE_CLASS


def comparison(
    task: Task,
    classes: list[str] | None,
    splits: Mapping[str, Split | None],
    metrics: Mapping[str, Any],
) -> dict[str, Any]:
    """Fields of a summary. Without `classes`, they name none."""
    targets = {name: split.targets for name, split in splits.items() if split}
    fields: dict[str, Any] = {"baseline": baseline(task, targets, metrics)}
    matters = any(name in OF_POSITIVE_CLASS for name in task.directions())
    if classes and task.positive_class is not None and matters:
        fields["positive_class"] = classes[task.positive_class]
    return fields
