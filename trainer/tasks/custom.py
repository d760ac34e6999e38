"""`task._target_`: a task of the user's."""

from trainer.errors import InputError, refuse
from trainer.plugins import Plugin, describe
from trainer.schema.task.own import CustomTaskSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Task


def build(spec: CustomTaskSpec, data: DataInfo) -> Task:
    task: Task = Plugin("task", spec).create_a(Task)
    if type(task).metrics is not Task.metrics and type(task).score is Task.score:
        reason = "It has a method metrics, which gets the rows of score(outputs, batch). Add that."
        raise refuse("task", reason)
    task.data = data
    try:
        task.setup()
    except InputError:
        raise
    except Exception as error:
        raise refuse("task", f"Its setup raised {describe(error)}") from None
    return task
