"""`model=huggingface`."""

from typing import Literal

from trainer.spec.model.base import BaseModelSpec


class HuggingFaceSpec(BaseModelSpec):
    """huggingface"""

    type: Literal["huggingface"] = "huggingface"
