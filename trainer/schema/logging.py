"""`logging`: how much the command prints. The run's files are the same at every level."""

from typing import Literal

from trainer.schema.base import Natural, Spec

Level = Literal["warning", "info", "debug", "trace"]


class LoggingSpec(Spec):
    """How much a training run prints."""

    level: Level = "info"
    """`warning`: only trouble and the ending. `debug` adds what each worker does besides training,
    and how long it takes; `trace` adds every sink."""

    ranks: list[Natural] | Literal["all"] = "all"
    """The ranks whose `debug` and `trace` lines are printed."""
