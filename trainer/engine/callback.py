"""The base class of callbacks that run in a worker. Every rank makes the same calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.engine.alarms import Alarm

FAULT_STEP = "train_fault_step"
"""An error's attribute for its step, where that need not be the one under way."""


@dataclass(frozen=True)
class Stop:
    """A decision to end the run here, as finished."""

    reason: str


@dataclass(frozen=True)
class Boundary:
    """The end of a sink, once its last step has been evaluated, decided on and logged."""

    step: int
    alarms: frozenset[Alarm]
    finished: bool

    @property
    def last(self) -> bool:
        """Whether the loop ends here, because the run is finished or was asked to stop."""
        return self.finished or Alarm.STOP in self.alarms


class ClosingStoppedError(Exception):
    """A stop cut short a callback's long work after the final save. A resume goes on with it."""


class Callback:
    """Takes part in the training loop. A subclass overrides the hooks that it needs."""

    name: str
    """The key of its state in a checkpoint."""

    def next_due(self, step: int) -> int | None:
        """The first step after `step` at which a sink must end for this callback's sake."""
        return None

    def before_sink(self, step: int) -> None:
        """Called before a run of steps that begins with `step`."""

    def before_eval(self, step: int) -> None:
        """Called before the weights of `step` are evaluated."""

    def review(self, step: int, metrics: Mapping[str, Any]) -> Stop | None:
        """Decide whether to stop, after a sink that ended with `step`.

        `metrics` is empty unless that step was evaluated. The hook may talk to other ranks, so it
        must change no state: a peer's death repeats it.
        """
        return None

    def after_eval(self, state: dict[str, Any], metrics: Mapping[str, Any]) -> Stop | None:
        """Decide whether to stop, after a scheduled evaluation.

        `state` is plain JSON, empty at first. It is saved, resumed and rolled back.
        """
        return None

    def after_sink(self, boundary: Boundary) -> None:
        """Called once a sink's last step has been evaluated and logged.

        It is also called where a run starts or recovers, so it may see a step twice.
        """
