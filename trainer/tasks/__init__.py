"""Tasks: what a model's outputs mean, their loss and their metrics."""

from collections.abc import Sequence

from trainer.errors import refuse
from trainer.spec.task import TaskSpec
from trainer.tasks.base import Task
from trainer.tasks.choices import choose
from trainer.tasks.classification import Classification
from trainer.tasks.multilabel import Multilabel
from trainer.tasks.positive import positive_class
from trainer.tasks.regression import Regression
from trainer.tasks.weights import UNCOUNTED, ClassCounts, example_weights, presence_weights

__all__ = ["ClassCounts", "Classification", "Multilabel", "Regression", "Task", "build_task"]


def build_task(
    spec: TaskSpec,
    task_type: str,
    classes: Sequence[str] | None,
    target_mean: float,
    target_scale: float,
    vocabulary: int | None = None,
    counts: ClassCounts = UNCOUNTED,
) -> Task:
    """The task for a prepared label. A loss or metric that does not suit it is refused."""
    if spec.class_weights and not (classes and counts.by_class):
        reason = f"It needs the classes of training data, and this {task_type} task has none."
        raise refuse("task.class_weights", reason)
    binary = task_type == "classification" and len(classes or ()) == 2
    if spec.positive_class is not None and not binary:
        raise refuse("task.positive_class", "It is for classification with exactly two classes.")
    if vocabulary is not None:
        from trainer.tasks.language_model import build_language_model

        return build_language_model(spec, vocabulary, counts)
    if task_type == "regression":
        loss, metrics = choose(spec, Regression.menu(), other=Classification.menu(5))
        return Regression(loss, metrics, target_mean, target_scale)
    if not classes or task_type not in ("classification", "multilabel"):
        raise ValueError(f"no task of type {task_type!r} with classes {classes!r}")
    single = Classification.menu(len(classes), counts.has_rare_class)
    weigh = presence_weights if task_type == "multilabel" else example_weights
    weights = weigh(spec.class_weights, classes, counts) if spec.class_weights else None
    if task_type == "multilabel":
        _, metrics = choose(spec, Multilabel.menu(counts.has_rare_class), other=single)
        return Multilabel(len(classes), metrics, counts, weights)
    _, metrics = choose(spec, single, other=Regression.menu())
    positive = positive_class(spec.positive_class, classes, counts) if binary else None
    return Classification(len(classes), metrics, counts, weights, positive)
