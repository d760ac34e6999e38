"""When every side logs a workload's loss, and where the losses are compared."""

from typing import NamedTuple


class Pacing(NamedTuple):
    log_every: int
    """Some tens of milliseconds of steps: the rows are the clock, and must cost next to nothing."""
    check_step: int
    """The loss has fallen well by here, and the slowest peer gets here in a few seconds."""


PACING = {
    "S": Pacing(256, 1024),
    "M": Pacing(16, 128),
    "C": Pacing(2, 64),
    "T": Pacing(1, 48),
    "L": Pacing(2, 32),
}
