"""Tasks: what a model's outputs mean, their loss and their metrics."""

from collections.abc import Sequence

from trainer.errors import refuse
from trainer.spec.task import TaskSpec
from trainer.tasks.base import Task
from trainer.tasks.choices import choose
from trainer.tasks.classification import Classification
from trainer.tasks.multilabel import Multilabel
from trainer.tasks.regression import Regression
from trainer.tasks.weights import ClassCounts, example_weights, presence_weights

__all__ = ["ClassCounts", "Classification", "Multilabel", "Regression", "Task", "build_task"]


def build_task(
    spec: TaskSpec,
    task_type: str,
    classes: Sequence[str] | None,
    target_mean: float,
    target_scale: float,
    vocabulary: int | None = None,
    counts: ClassCounts | None = None,
) -> Task:
    """The task for a prepared label. A loss or metric that does not suit it is refused."""
    if spec.class_weights and not (classes and counts and counts.by_class):
        reason = f"It needs the classes of training data, and this {task_type} task has none."
        raise refuse("task.class_weights", reason)
    if vocabulary is not None:
        from trainer.tasks.language_model import build_language_model

        return build_language_model(spec, vocabulary)
    if task_type == "regression":
        loss, metrics = choose(spec, Regression.menu(), other=Classification.menu(5))
        return Regression(loss, metrics, target_mean, target_scale)
    if not classes or task_type not in ("classification", "multilabel"):
        raise ValueError(f"no task of type {task_type!r} with classes {classes!r}")
    single = Classification.menu(len(classes))
    weigh = presence_weights if task_type == "multilabel" else example_weights
    weights = weigh(spec.class_weights, classes, counts) if spec.class_weights and counts else None
    if task_type == "multilabel":
        _, metrics = choose(spec, Multilabel.menu(), other=single)
        return Multilabel(len(classes), metrics, weights)
    _, metrics = choose(spec, single, other=Regression.menu())
    return Classification(len(classes), metrics, weights)
