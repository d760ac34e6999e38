"""`model._target_`."""

from trainer.schema.custom import CustomSpec
from trainer.schema.model.base import BaseModelSpec


class CustomModelSpec(BaseModelSpec, CustomSpec):
    """A third-party `nn.Module`, named by `model._target_`."""
