"""`model=text_classifier`."""

from typing import Literal

from trainer.spec.model.base import BaseModelSpec


class TextClassifierSpec(BaseModelSpec):
    """text_classifier"""

    type: Literal["text_classifier"] = "text_classifier"
