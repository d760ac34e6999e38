"""`data=arrays`."""

from typing import Literal

from trainer.spec.data.base import BaseDataSpec


class ArraysSpec(BaseDataSpec):
    """Arrays of numbers."""

    type: Literal["arrays"] = "arrays"
