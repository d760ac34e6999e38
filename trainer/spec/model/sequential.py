"""`model=sequential`."""

from typing import Literal

from trainer.spec.model.base import BaseModelSpec


class SequentialSpec(BaseModelSpec):
    """sequential"""

    type: Literal["sequential"] = "sequential"
