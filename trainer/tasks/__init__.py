"""Tasks: what a model's outputs mean, with their loss, metrics and answers.

The module named after a `task.type` has `build(spec, data) -> Task`.
"""

from importlib import import_module

from trainer.schema.task import TaskSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Task

__all__ = ["Task", "build_task", "task_type"]


def task_type(spec: TaskSpec, data: DataInfo) -> str:
    """`task.type`, with `auto` settled by the label."""
    return data.target.kind if spec.type == "auto" and data.target else spec.type


def build_task(spec: TaskSpec, data: DataInfo) -> Task:
    """Build the task for prepared data. A loss or metric that does not suit it is refused."""
    task: Task = import_module(f"{__name__}.{task_type(spec, data)}").build(spec, data)
    task.data = data
    task.setup()
    return task
