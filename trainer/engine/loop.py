"""The training loop. A step is: update, evaluate, decide, log, save."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.distributed.group import Group
from trainer.engine.alarms import Alarm, Alarms
from trainer.engine.calibration import Calibration
from trainer.engine.callback import Boundary, Callback, ClosingStoppedError
from trainer.engine.learner import Learner
from trainer.engine.metrics_log import MetricsLog
from trainer.engine.objective import Objective
from trainer.engine.sink import Sink, SinkResult
from trainer.engine.timeline import Calendar, Timeline
from trainer.process.heartbeat import Heartbeat
from trainer.rundir.logs import Row
from trainer.schema.callbacks.deciders import TRAIN_LOSS
from trainer.state import Lap, Progress


@dataclass
class Loop:
    """Trains from the state's present step to the end, on one group of workers.

    Whatever it raises, the state is left at a completed step, from which a new loop can go on.
    """

    learner: Learner
    sink: Sink
    sink_size: int
    group: Group
    heartbeat: Heartbeat
    timeline: Timeline
    metrics_log: MetricsLog
    alarms: Alarms
    callbacks: Sequence[Callback]
    validate: Callable[[], dict[str, Any]] | None
    evaluations: Calendar
    objective: Objective
    """What the best weights go by."""
    skip: Collection[int]
    """Steps whose batch is to be passed over."""
    report: Callable[[list[Row], Lap | None], None]
    scores_start: bool = False
    """Whether the weights are evaluated before the first step too."""
    pause_step: int | None = None
    """The step after which the loop stops as if it had been asked to."""
    calibration: Calibration | None = None
    """What `validate` fits, if anything."""

    @property
    def progress(self) -> Progress:
        return self.learner.state.progress

    def run(self) -> bool:
        """Train, and return true if the run finished or false if it was asked to stop."""
        alarms: frozenset[Alarm] = frozenset()
        if self.scores_start and self.validate and not self.progress.step:
            # Only for comparison: it decides nothing, and is never the best.
            self.progress.first_metrics = self.validate()
            self.report([self.metrics_log.first_row(self.progress.first_metrics)], None)
        while True:
            if not self.progress.settled:
                self._settle(alarms)
            if self.pause_step and self.progress.step >= self.pause_step:
                alarms |= {Alarm.STOP}
            boundary = Boundary(self.progress.step, alarms, self._finished())
            try:
                for callback in self.callbacks:
                    callback.after_sink(boundary)
            except ClosingStoppedError:
                return False
            if boundary.last:
                return boundary.finished
            self.alarms.restart(alarms)
            interrupted = self._train()
            alarms = self.alarms.agree(self.group) if interrupted else frozenset()

    def _finished(self) -> bool:
        return (
            self.progress.stop_reason is not None or self.progress.step >= self.timeline.last_step
        )

    def _train(self) -> bool:
        """Run one sink. True if an alarm cut it short."""
        progress = self.progress
        first = progress.step + 1
        for callback in self.callbacks:
            callback.before_sink(first)
        started, waited = time.perf_counter(), self.heartbeat.waited
        if first in self.skip:
            progress.skipped.append(first)
            result = SinkResult(losses=[[0.0, 0.0]])
        else:
            steps = range(first, self._next_cut(progress.step) + 1)
            idle = len(progress.skipped) + progress.empty_steps
            result = self.sink.run(steps, idle, self.alarms.any_due)
            progress.empty_steps += result.empty_steps
        rows = self.metrics_log.add_steps(progress, result.losses)
        for row in rows if result.scaling else ():
            row |= result.scaling[row["step"] - first]
        if result.losses:
            progress.add_recent(result.losses)
            total, count, *_ = (sum(column) for column in zip(*result.losses, strict=True))
            lap = Lap(
                step=progress.step,
                epoch=self.timeline.epoch(progress.step),
                steps=len(result.losses),
                loss=total / count if count else None,
                seconds=time.perf_counter() - started,
                data_seconds=result.data_seconds,
                wait_seconds=self.heartbeat.waited - waited,
            )
            self.report(rows, lap)
        if result.error is not None:
            raise result.error
        return result.interrupted

    def _next_cut(self, step: int) -> int:
        """The last step of the sink that follows `step`."""
        cuts = [
            step + self.sink_size,
            self.timeline.last_step,
            self.pause_step,
            self.evaluations.next_due(step) if self.validate else None,
            *(skipped - 1 for skipped in self.skip if skipped > step),
            *(callback.next_due(step) for callback in self.callbacks),
        ]
        return min(cut for cut in cuts if cut is not None)

    def _settle(self, alarms: frozenset[Alarm]) -> None:
        """Evaluate, decide and log for the present step, as far as each is due."""
        progress = self.progress
        due = Alarm.EVALUATE in alarms or self.evaluations.is_due(progress.step)
        # The parts that a peer's death can break come before any change to the state.
        metrics = self._evaluate() if due or self._finished() else {}
        stops = [callback.review(progress.step, metrics) for callback in self.callbacks]
        if stop := next(filter(None, stops), None):
            progress.stop_reason = stop.reason
        total, count = progress.recent_loss
        known = metrics | ({TRAIN_LOSS: total / count} if count else {})
        if metrics and self.calibration:
            self.calibration.keep()
        if metrics:
            progress.metrics, progress.metrics_step = metrics, progress.step
        if self.validate and (due or self.timeline.last_step <= progress.step):
            self._keep_if_best(known)
        # Not on a closing evaluation, which a run that is trained further would never have had.
        if self.validate and due:
            self._decide(known)
            progress.recent_loss = [0.0, 0.0]
        rows = self.metrics_log.settle(progress, metrics, Alarm.LOG in alarms, self._finished())
        progress.settled = True
        if rows:
            self.report([row | self.learner.scaling() for row in rows], None)

    def _evaluate(self) -> dict[str, Any]:
        if self.validate is None:
            return {}
        for callback in self.callbacks:
            callback.before_eval(self.progress.step)
        return self.validate()

    def _keep_if_best(self, metrics: dict[str, Any]) -> None:
        progress = self.progress
        if self.objective.improves(metrics, on=progress.best_metrics):
            self.learner.keep_as_best()
            progress.best_step = progress.step
            progress.best_metrics = {
                name: value
                for name, value in metrics.items()
                if name != TRAIN_LOSS or name == self.objective.metric
            }

    def _decide(self, metrics: dict[str, Any]) -> None:
        progress = self.progress
        for callback in self.callbacks:
            state = progress.callbacks.get(callback.name, {})
            if stop := callback.after_eval(state, metrics):
                progress.stop_reason = stop.reason
            if state:
                progress.callbacks[callback.name] = state
