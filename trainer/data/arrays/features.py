"""What is fitted."""

from typing import Literal

from trainer.data.saved import Saved
from trainer.signature import Inputs


class ArraysFeatures(Saved):
    type: Literal["arrays"] = "arrays"

    @property
    def inputs(self) -> Inputs:
        raise NotImplementedError

    def describe(self) -> list[str]:
        raise NotImplementedError
