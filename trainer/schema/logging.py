"""`logging`: how much the command prints. The run's files are the same at every level."""

from collections.abc import Iterator
from typing import Literal

from trainer.schema.base import Conflict, Natural, RunFacts, Spec

Level = Literal["warning", "info", "debug", "trace"]


class LoggingSpec(Spec):
    """How much a training run prints."""

    level: Level = "info"
    """`warning`: only trouble and the ending. `debug` adds what each worker does besides training,
    and how long it takes; `trace` adds every sink."""

    ranks: list[Natural] | Literal["all"] = "all"
    """The ranks whose `debug` and `trace` lines are printed."""

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if self.ranks != "all" and self.level not in ("debug", "trace"):
            reason = "It chooses among debug and trace lines. Add logging.level=debug."
            yield Conflict("logging.ranks", reason, ("logging.level",))
