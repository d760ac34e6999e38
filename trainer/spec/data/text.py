"""`data=text`."""

from typing import Literal

from trainer.spec.data.base import BaseDataSpec


class TextSpec(BaseDataSpec):
    """Text, for a language model or for classification."""

    type: Literal["text"] = "text"
