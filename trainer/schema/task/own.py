"""The tasks whose loss is the user's code."""

from typing import Annotated, Literal

from trainer.schema.base import Role
from trainer.schema.custom import CustomSpec
from trainer.schema.task.base import BaseTaskSpec, LabelRequest


class FromModelSpec(BaseTaskSpec):
    """The model returns its own loss: a tensor, or a mapping with `loss`. No label is needed."""

    type: Annotated[Literal["from_model"], Role.FIXED] = "from_model"
    label = LabelRequest(required=False, scaled=False)


class CustomTaskSpec(BaseTaskSpec, CustomSpec):
    """A subclass of `trainer.Task`, named by `task._target_`."""

    label = LabelRequest(required=False, scaled=False)
