"""`checkpoint`: when and how the state is saved."""

from typing import Literal

from trainer.spec.base import Count, Spec
from trainer.spec.interval import Every, Interval


class CheckpointSpec(Spec):
    """Saving. A run also saves when it stops and when it finishes."""

    every: Every | None = Interval(60, "seconds")
    """Steps, epochs or time between saves. `null` saves only at the end."""

    keep: Count = 3
    """How many of the newest checkpoints are kept."""

    background: Literal["none", "thread", "process"] = "thread"
    """Where a checkpoint is written while training goes on."""
