"""What is fitted."""

from typing import Literal

from trainer.data.saved import Saved
from trainer.signature import Inputs


class TextFeatures(Saved):
    type: Literal["text"] = "text"

    @property
    def inputs(self) -> Inputs:
        raise NotImplementedError

    def describe(self) -> list[str]:
        raise NotImplementedError
