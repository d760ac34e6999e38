"""`task._target_`: a task of the user's."""

from trainer.plugins import Plugin
from trainer.schema.task import CustomTaskSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Task


def build(spec: CustomTaskSpec, data: DataInfo) -> Task:
    task: Task = Plugin("task", spec).create_a(Task)
    return task
