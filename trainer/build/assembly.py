"""A plan on a device: the objects that one worker trains with."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.build import deciders, monitors, recorders
from trainer.build.autos import sink_size
from trainer.build.objectives import TEST, VALID
from trainer.build.plan import Plan
from trainer.build.station import Station
from trainer.engine.alarms import Alarm, Alarms
from trainer.engine.callback import Callback
from trainer.engine.evaluate import evaluate
from trainer.engine.learner import Learner
from trainer.engine.logbook import Logbook
from trainer.engine.loop import Loop
from trainer.engine.loss_scale import scaler_for
from trainer.engine.seal import Seal
from trainer.engine.sink import Sink
from trainer.engine.step import Step
from trainer.engine.timeline import Timeline
from trainer.engine.wrapping import Wrapping
from trainer.rundir.logs import Row
from trainer.runtime.group import Group
from trainer.runtime.pulse import Pulse
from trainer.state import Lap
from trainer.tasks.diagnostics import Diagnosed


def assemble(plan: Plan, device: torch.device, pulse: Pulse) -> "Assembly":
    if plan.partition is None:
        return Assembly(plan, device, pulse)
    from trainer.build.split_assembly import SplitAssembly

    return SplitAssembly(plan, device, pulse)


class Assembly:
    """For a worker that holds the whole model. `SplitAssembly` is for one that holds a part."""

    def __init__(self, plan: Plan, device: torch.device, pulse: Pulse) -> None:
        self.plan = plan
        self.pulse = pulse
        spec = plan.spec
        self.learner = Learner(plan.model, plan.optimizer, device, scaler_for(spec), spec.ema)
        wrapping = Wrapping(plan.model, spec.precision, spec.recompute)
        self._step = Step(self.learner, plan.task, spec.fault_tolerance.spike_factor, wrapping)
        self._sinks: dict[int, Sink] = {}

    def take_rank(self, rank: int, initial: bool = True) -> None:
        """Under a layout, a new rank gets a new learner: with the initial values, or zeros."""

    def bind(self, group: Group) -> None:
        """Collective. Under a layout, the model computes on the group that was bound last."""

    @property
    def seal(self) -> Seal | None:
        """Under a layout, over this rank's weights and slots. Each step checks and renews it."""
        return None

    def step_totals(self) -> tuple[int, list[float]] | None:
        """Under a layout: the newest step that was completed here, and what `finish_step` needs."""
        return None

    def finish_step(self, step: int, totals: list[float]) -> bool:
        """Update the tensors as other ranks have, if the last collective of `step` broke here."""
        return False

    @property
    def timeline(self) -> Timeline:
        progress = self.learner.state.progress
        return self.plan.timeline.from_here(progress.step, progress.position)

    def sink(self, ranks: int) -> Sink:
        """A worker's share of a batch, and so its graph, depends on the size of its group."""
        if ranks not in self._sinks:
            plan = self.plan
            self._sinks = {
                ranks: Sink(
                    plan.spec,
                    self._step,
                    plan.dataset.train,
                    plan.division(ranks),
                    ranks,
                    self.pulse,
                )
            }
        return self._sinks[ranks]

    def loop(
        self,
        group: Group,
        callbacks: Sequence[Callback],
        skip: Collection[int],
        stop_requested: Callable[[], bool],
        report: Callable[[list[Row], Lap | None], None],
        post: Callable[..., None] = lambda topic, /, **fields: None,
        emit: Callable[..., None] = lambda event, /, **fields: None,
    ) -> Loop:
        plan, spec, timeline = self.plan, self.plan.spec, self.timeline
        sink = self.sink(group.size)
        self.bind(group)
        station = Station(
            plan,
            self.learner,
            sink,
            group,
            timeline,
            self.pulse,
            post,
            emit,
            stop_requested,
            self.result,
        )
        steering = deciders.Steering.at(station)
        sink.follow(group, timeline, steering.schedule)
        intervals = {
            Alarm.EVALUATE: steering.evaluations.every,
            Alarm.LOG: spec.log_every,
            Alarm.SAVE: spec.checkpoint.every,
        }
        callbacks = [
            *steering.callbacks,
            *(custom for custom in plan.custom_callbacks if isinstance(custom, Callback)),
            *callbacks,
            *(made for kind in (monitors, recorders, deciders) for made in kind.in_worker(station)),
        ]

        steering.adopt(station, partial(self.score, self.learner.best, group, [VALID]))
        evaluates = plan.dataset.valid or spec.callbacks.monitoring
        return Loop(
            learner=self.learner,
            sink=sink,
            sink_size=sink_size(plan),
            group=group,
            pulse=self.pulse,
            timeline=timeline,
            logbook=Logbook(spec.log_every, timeline, steering.schedule, spec.optimizer.lr),
            alarms=Alarms(intervals, stop_requested),
            callbacks=callbacks,
            validate=partial(self.validate, group) if evaluates else None,
            evaluations=steering.evaluations,
            objective=plan.best_objective,
            skip=skip,
            report=report,
        )

    def validate(self, group: Group) -> dict[str, Any]:
        return self.score(self.learner.delivered, group, [VALID])

    def result(self) -> tuple[Mapping[str, Tensor], int]:
        """The weights that a finished run delivers, and their step."""
        learner, progress = self.learner, self.learner.state.progress
        if self.plan.delivers_best and progress.best_step is not None:
            return learner.best, progress.best_step
        return learner.delivered, progress.step

    def score(
        self,
        weights: Mapping[str, Tensor],
        group: Group,
        prefixes: Sequence[str] = (VALID, TEST),
        diagnosed: bool = False,
    ) -> dict[str, Any]:
        """The metrics of `weights` on the held-out splits that the run has."""
        splits = {VALID: self.plan.dataset.valid, TEST: self.plan.dataset.test}
        task = Diagnosed(self.plan.task) if diagnosed else self.plan.task
        forward, scorers = self.learner.forward_with(weights), self._scorers(group)
        lockstep = self.plan.partition is not None
        metrics: dict[str, Any] = {}
        with self.pulse.slowly("evaluating"):
            for prefix in prefixes:
                if split := splits[prefix]:
                    found = evaluate(forward, task, split, self.learner.device, scorers, lockstep)
                    metrics |= {prefix + name: value for name, value in found.items()}
        return metrics

    def _scorers(self, group: Group) -> Group:
        """The ranks that take turns at a split's examples."""
        return group
