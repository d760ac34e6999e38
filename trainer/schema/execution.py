"""`sink`: how steps are executed."""

from typing import Annotated, Literal

from pydantic import Field

from trainer.schema.base import Auto, Count, Natural, Role, Spec


class SinkSpec(Spec):
    """The dataset sink: many steps for each round trip to the host."""

    size: Annotated[Count | Literal["auto", -1], Role.NEUTRAL] = "auto"
    """Steps per round trip; -1 is an epoch. A due save, evaluation or stop cuts a sink short."""

    compile: bool | Auto = "auto"
    """Compile the step to one graph. `auto` does so where the planned work repays it."""

    fast_kernels: bool | Auto = "auto"
    """Let an eager step use faster kernels that round otherwise, such as a fused Adam.

    `auto` does so, except in a run that 0.1.0 began, which keeps its bits.
    """

    resident: Annotated[bool | Auto, Role.NEUTRAL] = "auto"
    """Keep the training data on the device. `auto` does so if it fits; if not, it is prefetched."""

    prefetch: Annotated[Natural, Field(le=64), Role.NEUTRAL] = 2
    """Blocks of batches that are gathered ahead, when the data is not resident."""
