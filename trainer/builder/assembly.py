"""The objects that one worker trains with, built from a plan on its device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.builder import deciders, generation
from trainer.builder.autos import replays_passes, sink_size
from trainer.builder.callbacks import worker_callbacks
from trainer.builder.contexts import WorkerContext
from trainer.builder.fitted import MOST_CALIBRATED, folded_examples
from trainer.builder.objectives import TEST, VALID
from trainer.builder.plan import Plan
from trainer.distributed.group import Group
from trainer.engine.alarms import Alarm, Alarms
from trainer.engine.calibration import Calibration
from trainer.engine.callback import Callback
from trainer.engine.embedding_sink import EmbeddingSink
from trainer.engine.evaluate import evaluate
from trainer.engine.fast_kernels import kernels_for
from trainer.engine.learner import Learner
from trainer.engine.loop import Loop
from trainer.engine.loss_scale import scaler_for
from trainer.engine.metrics_log import MetricsLog
from trainer.engine.pass_context import PassContext
from trainer.engine.replicated_sink import ReplicatedSink
from trainer.engine.sink import Sink
from trainer.engine.step import Step
from trainer.engine.timeline import Timeline
from trainer.generation import scoring
from trainer.models.fitted import Fitted
from trainer.process.heartbeat import Heartbeat
from trainer.rundir.logs import Row
from trainer.state import Lap


class Assembly(ABC):
    """A learner with its sink, from which a loop is made for each group of workers."""

    learner: Learner
    calibration: Calibration | None = None

    def __init__(self, plan: Plan, heartbeat: Heartbeat) -> None:
        self.plan = plan
        self.heartbeat = heartbeat

    @abstractmethod
    def sink(self, ranks: int) -> Sink:
        """The sink for a group of so many workers."""

    @abstractmethod
    def bind(self, group: Group) -> Group:
        """Compute with `group` from now on. Returns its ranks that take different examples."""

    @property
    def timeline(self) -> Timeline:
        progress = self.learner.state.progress
        return self.plan.timeline.from_here(progress.step, progress.position)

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
        context = WorkerContext(
            plan,
            self.learner,
            sink,
            group,
            timeline,
            self.heartbeat,
            post,
            emit,
            stop_requested,
            self.result,
        )
        steering = deciders.Steering.at(context)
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
            *worker_callbacks(context),
        ]

        steering.adopt(context, partial(self.score, self.learner.best, group, [VALID]))
        evaluates = plan.dataset.valid or spec.callbacks.monitoring
        return Loop(
            learner=self.learner,
            sink=sink,
            sink_size=sink_size(plan),
            group=group,
            heartbeat=self.heartbeat,
            timeline=timeline,
            metrics_log=MetricsLog(
                spec.log_every,
                timeline,
                steering.schedule,
                spec.optimizer.lr,
                plan.task.logged_terms,
            ),
            alarms=Alarms(intervals, stop_requested),
            callbacks=callbacks,
            validate=partial(self.validate, group) if evaluates else None,
            evaluations=steering.evaluations,
            objective=plan.best_objective,
            skip=skip,
            report=report,
            scores_start=generation.is_fine_tune(plan)
            or (plan.task.works_untrained and generation.starts_trained(plan)),
            pause_step=plan.pause_step,
            calibration=self.calibration,
        )

    def validate(self, group: Group) -> dict[str, Any]:
        weights: Mapping[str, Tensor] = self.learner.delivered
        if self.calibration:
            with self.heartbeat.slow_work("evaluating"):
                weights = self.calibration.calibrated()
        return self.score(weights, group, [VALID])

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
        forward, scorers = self.learner.forward_with(weights), self.bind(group)
        task, device = self.plan.task, self.learner.device
        lockstep = self.plan.partition is not None
        metrics: dict[str, Any] = {}
        with self.heartbeat.slow_work("evaluating"):
            for prefix in prefixes:
                if split := splits[prefix]:
                    found = evaluate(
                        forward,
                        task,
                        split,
                        device,
                        scorers,
                        lockstep=lockstep,
                        diagnosed=diagnosed,
                    )
                    if scoring.wanted(task):
                        writer = generation.writer_for(self.plan, self.learner, self.heartbeat)
                        greedy = partial(writer.greedy, weights, scorers)
                        found |= scoring.score(
                            self.plan.spec.task, task, split, writer.prompter, greedy, scorers
                        )
                    metrics |= {prefix + name: value for name, value in found.items()}
                    task = task.after_validation(found)
        return metrics


class ReplicatedAssembly(Assembly):
    """The assembly of a worker that holds the whole model."""

    def __init__(self, plan: Plan, device: torch.device, heartbeat: Heartbeat) -> None:
        super().__init__(plan, heartbeat)
        spec, fields = plan.spec, plan.dataset.train.fields
        self.learner = Learner(plan.model, plan.optimizer, device, scaler_for(spec), spec.ema)
        if plan.start:
            self.learner.state.take_over(plan.start)
        wrapping = PassContext(plan.model, spec.precision, spec.recompute, kernels_for(spec))
        spike_factor = spec.fault_tolerance.spike_factor
        self._step = Step(self.learner, plan.task, fields, spike_factor, wrapping)
        self._sinks: dict[int, ReplicatedSink] = {}
        if plan.task.data.folds and isinstance(plan.model, Fitted):
            examples = folded_examples(plan.dataset, plan.task, MOST_CALIBRATED)
            self.calibration = Calibration(self.learner, plan.model, examples)

    def sink(self, ranks: int) -> ReplicatedSink:
        """Build the sink once for each group size, which sets a worker's share of a batch."""
        if ranks not in self._sinks:
            plan, division = self.plan, self.plan.division(ranks)
            source = plan.dataset.train
            parts = plan.spec, self._step, source, division, ranks, self.heartbeat
            if self.learner.embeddings.by_name:
                sink: ReplicatedSink = EmbeddingSink(*parts)
            else:
                sink = ReplicatedSink(*parts, replays=replays_passes(plan))
            self._sinks = {ranks: sink}
        return self._sinks[ranks]

    def bind(self, group: Group) -> Group:
        return group
