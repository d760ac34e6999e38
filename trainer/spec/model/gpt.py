"""`model=gpt`."""

from typing import Literal

from trainer.spec.model.base import BaseModelSpec


class GptSpec(BaseModelSpec):
    """gpt"""

    type: Literal["gpt"] = "gpt"
