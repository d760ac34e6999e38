"""A plan on a device: the objects that one worker trains with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.build.autos import sink_size
from trainer.build.plan import TEST, VALID, Plan
from trainer.callbacks.early_stopping import EarlyStopping
from trainer.engine.alarms import Alarm, Alarms
from trainer.engine.callback import Callback
from trainer.engine.evaluate import evaluate
from trainer.engine.learner import Learner
from trainer.engine.logbook import Logbook, Row
from trainer.engine.loop import Loop
from trainer.engine.sink import Sink
from trainer.engine.step import Step
from trainer.engine.timeline import Timeline
from trainer.optim.schedules import build_schedule
from trainer.runtime.group import Group
from trainer.runtime.pulse import Pulse
from trainer.state import Lap


class Assembly:
    def __init__(self, plan: Plan, device: torch.device, pulse: Pulse) -> None:
        self.plan = plan
        self.pulse = pulse
        self.learner = Learner(plan.model, plan.optimizer, device)
        self._step = Step(self.learner, plan.task, plan.spec.fault_tolerance.spike_factor)
        self._sinks: dict[int, Sink] = {}

    @property
    def timeline(self) -> Timeline:
        progress = self.learner.state.progress
        return self.plan.timeline.from_here(progress.step, progress.position)

    def sink(self, ranks: int) -> Sink:
        """A worker's share of a batch, and so its graph, depends on the size of its group."""
        if ranks not in self._sinks:
            plan = self.plan
            self._sinks = {
                ranks: Sink(plan.spec, self._step, plan.dataset.train, ranks, self.pulse)
            }
        return self._sinks[ranks]

    def loop(
        self,
        group: Group,
        callbacks: Sequence[Callback],
        skip: Collection[int],
        stop_requested: Callable[[], bool],
        report: Callable[[list[Row], Lap | None], None],
    ) -> Loop:
        plan, spec, timeline = self.plan, self.plan.spec, self.timeline
        schedule = build_schedule(spec.schedule, timeline.last_step, timeline.steps_per_epoch)
        sink = self.sink(group.size)
        sink.follow(group, timeline, schedule)
        intervals = {
            Alarm.EVALUATE: spec.eval_every,
            Alarm.LOG: spec.log_every,
            Alarm.SAVE: spec.checkpoint.every,
        }
        callbacks = [*(c for c in plan.custom_callbacks if isinstance(c, Callback)), *callbacks]
        if plan.early_stopping:
            callbacks = [EarlyStopping(plan.early_stopping, plan.stopping_objective), *callbacks]

        progress = self.learner.state.progress
        if progress.best_step is not None and plan.objective.metric not in progress.best_metrics:
            # The objective has changed, and the best weights must not lose for want of a score.
            progress.best_metrics = self.score(self.learner.best, group, [VALID])

        def validate() -> dict[str, Any]:
            return self.score(self.learner.current, group, [VALID])

        return Loop(
            learner=self.learner,
            sink=sink,
            sink_size=sink_size(plan),
            group=group,
            timeline=timeline,
            logbook=Logbook(spec.log_every, timeline, schedule, spec.optimizer.lr),
            alarms=Alarms(intervals, stop_requested),
            callbacks=callbacks,
            validate=validate if plan.dataset.valid else None,
            eval_every=spec.eval_every,
            objective=plan.objective,
            skip=skip,
            report=report,
        )

    def result(self) -> tuple[Mapping[str, Tensor], int]:
        """The weights that a finished run delivers, and their step."""
        learner, progress = self.learner, self.learner.state.progress
        if self.plan.spec.open_ended and progress.best_step is not None:
            return learner.best, progress.best_step
        return learner.current, progress.step

    def score(
        self, weights: Mapping[str, Tensor], group: Group, prefixes: Sequence[str] = (VALID, TEST)
    ) -> dict[str, Any]:
        """The metrics of `weights` on the held-out splits that the run has."""
        splits = {VALID: self.plan.dataset.valid, TEST: self.plan.dataset.test}
        forward = self.learner.forward_with(weights)
        metrics: dict[str, Any] = {}
        with self.pulse.slowly("evaluating"):
            for prefix in prefixes:
                if split := splits[prefix]:
                    found = evaluate(forward, self.plan.task, split, self.learner.device, group)
                    metrics |= {prefix + name: value for name, value in found.items()}
        return metrics
