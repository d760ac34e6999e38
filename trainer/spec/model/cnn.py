"""`model=cnn`."""

from typing import Literal

from trainer.spec.model.base import BaseModelSpec


class CnnSpec(BaseModelSpec):
    """cnn"""

    type: Literal["cnn"] = "cnn"
