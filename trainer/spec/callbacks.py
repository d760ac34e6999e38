"""`callbacks`: a mapping by name. `null` turns one off, and `{}` turns it on as it is."""

from typing import Annotated

from pydantic import Field

from trainer.spec.base import Count, Role, Spec, Text
from trainer.spec.custom import TargetSpec
from trainer.spec.interval import EVERY_EPOCH, Duration, Every, Interval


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


class EarlyStoppingSpec(Spec):
    """End the run when a validation metric stops improving."""

    monitor: Text | None = None
    """A validation metric, as named in `metrics.jsonl`. By default, the `objective`."""

    patience: Count = 15
    """Evaluations in a row, not epochs, that may fail to improve."""

    min_delta: float = Field(default=0.0, ge=0)
    """A gain of this size or less, in the metric's units, is no improvement."""


class CallbacksSpec(Spec):
    """What watches the run, and what may end it."""

    progress: ProgressSpec | None = Field(default_factory=ProgressSpec)
    loss_monitor: LossMonitorSpec | None = None
    time_monitor: TimeMonitorSpec | None = None
    history: HistorySpec | None = None
    early_stopping: Annotated[EarlyStoppingSpec | None, Role.SHAPING] = None

    custom: dict[str, TargetSpec | None] = Field(default_factory=dict)
    """Third-party callbacks by name. `callbacks.NAME._target_=PATH` adds one."""
