"""Tasks: what a model's outputs mean, their loss and their metrics."""

from collections.abc import Sequence

from trainer.spec.task import TaskSpec
from trainer.tasks.base import Task
from trainer.tasks.choices import choose
from trainer.tasks.classification import Classification
from trainer.tasks.regression import Regression

__all__ = ["Classification", "Regression", "Task", "build_task"]


def build_task(
    spec: TaskSpec,
    task_type: str,
    classes: Sequence[str] | None,
    target_mean: float,
    target_scale: float,
    vocabulary: int | None = None,
) -> Task:
    """The task for a prepared label. A loss or metric that does not suit it is refused."""
    if vocabulary is not None:
        from trainer.tasks.language_model import build_language_model

        return build_language_model(spec, vocabulary)
    if task_type == "regression":
        loss, metrics = choose(spec, Regression.menu(), other=Classification.menu(5))
        return Regression(loss, metrics, target_mean, target_scale)
    if task_type == "classification" and classes:
        _, metrics = choose(spec, Classification.menu(len(classes)), other=Regression.menu())
        return Classification(len(classes), metrics)
    raise ValueError(f"no task of type {task_type!r} with classes {classes!r}")
