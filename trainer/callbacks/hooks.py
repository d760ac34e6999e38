"""`callbacks.hooks`: functions of the user's, called on events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from trainer.distributed.group import Group
from trainer.engine.callback import FAULT_STEP, Boundary, Callback, Stop
from trainer.engine.timeline import Timeline
from trainer.process.heartbeat import Heartbeat
from trainer.schema.callbacks.deciders import TRAIN_LOSS, HooksSpec
from trainer.schema.interval import EVERY_EPOCH
from trainer.state import TrainState


@dataclass
class Moment:
    """What a hook is given."""

    event: str
    step: int | None
    """The step that is about to run, for a hook before one; otherwise the one just done.

    Under `mode=eval` there is no step, and no epoch.
    """
    epoch: int | None
    metrics: dict[str, Any]
    """The latest evaluation's, and `train/loss`: its mean since the evaluation before."""
    model: nn.Module | None
    """The live model, to be read only. None if `mode=eval` runs a graph or a sharded model."""
    rank: int
    run_dir: Path | None
    """None if `mode=eval` is given a graph alone."""
    stop_requested: bool = False

    def request_stop(self) -> None:
        """End the run, as finished, once `step` is done."""
        self.stop_requested = True


Hook = Callable[[Moment], object]


@dataclass
class Hooks(Callback):
    """Calls each function when its event is due, and passes on its request to stop."""

    spec: HooksSpec
    functions: Mapping[str, Hook]
    timeline: Timeline
    state: TrainState
    model: nn.Module
    group: Group
    heartbeat: Heartbeat
    run_dir: Path
    _asked: bool = False
    _ended: int = 0
    """The latest step whose end hook was called, which happens before its evaluation."""

    name = "hooks"

    def next_due(self, step: int) -> int | None:
        if self._asked:
            return step + 1
        dues = []
        if {"on_train_epoch_begin", "on_train_epoch_end"} & self.functions.keys():
            dues.append(self.timeline.next_due(EVERY_EPOCH, step))
        if {"on_train_step_begin", "on_train_step_end"} & self.functions.keys():
            dues.append(self.timeline.next_due(self.spec.every, step))
        if "on_train_step_begin" in self.functions:
            dues.append((self.timeline.next_due(self.spec.every, step + 1) or 0) - 1)
        return min(filter(None, dues), default=None)

    def before_sink(self, step: int) -> None:
        events = {
            "on_train_begin": step == self.state.progress.start_step + 1,
            "on_train_epoch_begin": self.timeline.is_due(EVERY_EPOCH, step - 1),
            "on_train_step_begin": self.timeline.is_due(self.spec.every, step),
        }
        self._call(events, step)

    def before_eval(self, step: int) -> None:
        self._end_step(step)
        self._call({"on_eval_begin": True}, step)

    def review(self, step: int, metrics: Mapping[str, Any]) -> Stop | None:
        self._end_step(step)
        events = {
            "on_eval_end": bool(metrics),
            "on_train_epoch_end": self.timeline.is_due(EVERY_EPOCH, step),
        }
        self._call(events, step, metrics)
        return Stop("a hook asked for it") if self._asked else None

    def after_sink(self, boundary: Boundary) -> None:
        self._call({"on_train_end": boundary.last}, boundary.step)

    def _end_step(self, step: int) -> None:
        if step != self._ended:
            self._ended = step
            self._call({"on_train_step_end": self.timeline.is_due(self.spec.every, step)}, step)

    def _call(self, events: Mapping[str, bool], step: int, fresh: Mapping[str, Any] = {}) -> None:
        due = [event for event, happens in events.items() if happens and event in self.functions]
        if not due:
            return
        progress, asked = self.state.progress, False
        total, count = progress.recent_loss
        metrics = {**(fresh or progress.metrics), **({TRAIN_LOSS: total / count} if count else {})}
        for event in due if self.group.is_leader or self.spec.ranks == "all" else ():
            epoch, rank = self.timeline.epoch(step), self.group.rank
            moment = Moment(event, step, epoch, dict(metrics), self.model, rank, self.run_dir)
            with self.heartbeat.slow_work("hooks"):
                try:
                    self.functions[event](moment)
                except Exception as error:
                    # Not wrapped: the worker goes by its type.
                    vars(error)[FAULT_STEP] = step
                    raise
            asked |= moment.stop_requested
        self._asked |= any(wants_to_end for (wants_to_end,) in self.group.gather_ints([int(asked)]))
