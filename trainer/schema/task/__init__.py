"""`task` and `objective`: what is learnt, and how it is judged.

Each type of task is built by the module of its name in `trainer.tasks`.
"""

from typing import TYPE_CHECKING, Literal

from trainer.schema.base import Spec, Text, union_of
from trainer.schema.task.base import BaseTaskSpec
from trainer.schema.task.labelled import AutoTaskSpec

if TYPE_CHECKING:
    TaskSpec = BaseTaskSpec
else:
    TaskSpec = union_of(BaseTaskSpec, __name__, default=AutoTaskSpec)


class ObjectiveSpec(Spec):
    """What `best` and early stopping go by."""

    metric: Text = "valid/loss"
    """A validation metric, as named in `metrics.jsonl`."""

    direction: Literal["auto", "minimize", "maximize"] = "auto"
    """`auto` asks the metric."""
