"""`model._target_`."""

from trainer.spec.custom import CustomSpec
from trainer.spec.model.base import BaseModelSpec


class CustomModelSpec(BaseModelSpec, CustomSpec):
    """A third-party `nn.Module`, named by `model._target_`."""
