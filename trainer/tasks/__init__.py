"""Tasks: what a model's outputs mean, with their loss, metrics and answers.

The module named after a `task.type` is that task, and has `build(spec, data) -> Task`. Besides:

- `base` is the contract, `supervised` what the tasks with a label share, and `token_task` what
  those of a language model do;
- `metrics` is the arithmetic of the built-in metrics;
- `wiring`, `losses`, `folds`, `scoring` and `baseline` apply any task, for the engine.
"""

from importlib import import_module

from trainer.errors import refuse
from trainer.schema.task import TaskSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Task

__all__ = ["Task", "build_task", "task_type"]


def task_type(spec: TaskSpec, data: DataInfo) -> str:
    """Return `task.type`, with `auto` settled by the label."""
    return data.target.kind if spec.type == "auto" and data.target else spec.type


def build_task(spec: TaskSpec, data: DataInfo) -> Task:
    """Build the task for prepared data. A loss or metric that does not suit it is refused."""
    if spec.label_request.required and data.target is None:
        reason = "This task needs a label, and the data has none. Name it, or use task=from_model."
        raise refuse("data.label", reason)
    task: Task = import_module(f"{__name__}.{task_type(spec, data)}").build(spec, data)
    task.data = data
    return task
