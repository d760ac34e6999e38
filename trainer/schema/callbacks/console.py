"""Callbacks that print, and keep a history."""

from pydantic import Field

from trainer.schema.base import Spec
from trainer.schema.interval import EVERY_EPOCH, Duration, Every, Interval


class ProgressSpec(Spec):
    """A live bar on a terminal, and plain lines in a log."""

    every: Duration = Interval(10, "seconds")
    """Time between lines, when the output is not a terminal."""


class LossMonitorSpec(Spec):
    """Print each row of `metrics.jsonl`; `log_every` and `eval_every` say how often."""


class TimeMonitorSpec(Spec):
    """Print the mean time of a step, and how much of it was spent waiting for data."""

    every: Every = EVERY_EPOCH
    """Steps, epochs or time between lines. At most one line per sink."""


class HistorySpec(Spec):
    """Write `history.json` when the run ends: a list per metric, with a value per epoch."""


class ConsoleCallbacks(Spec):
    progress: ProgressSpec | None = Field(default_factory=ProgressSpec)
    loss_monitor: LossMonitorSpec | None = None
    time_monitor: TimeMonitorSpec | None = None
    history: HistorySpec | None = None
