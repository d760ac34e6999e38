"""`precision`: number formats."""

from typing import Literal

from trainer.spec.base import Spec


class PrecisionSpec(Spec):
    """The number format of the forward and backward pass."""

    type: Literal["fp32"] = "fp32"
