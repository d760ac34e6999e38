"""`model=resnet`."""

from typing import Literal

from trainer.spec.model.base import BaseModelSpec


class ResnetSpec(BaseModelSpec):
    """resnet"""

    type: Literal["resnet"] = "resnet"
