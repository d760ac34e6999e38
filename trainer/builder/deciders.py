"""Building the callbacks that set a run's learning rate, its evaluations and its end."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from trainer.builder.contexts import WorkerContext
from trainer.builder.plan import Plan
from trainer.callbacks.early_stopping import EarlyStopping
from trainer.callbacks.hooks import Hooks
from trainer.callbacks.learning_rate import ReduceLrOnPlateau, with_function, with_milestones
from trainer.engine.callback import Callback
from trainer.engine.comparable import BEST_CHECKPOINTS, BEST_WEIGHTS, adopt_objectives
from trainer.engine.objective import Objective
from trainer.engine.timeline import Calendar, Timeline
from trainer.errors import Problems, refuse
from trainer.optim.schedules import Schedule, build_schedule

_TRIED_STEPS = 100
"""At launch, a rate function is tried across the run: better refused now than hours in."""


@dataclass(frozen=True)
class Steering:
    """A run's schedule and evaluation steps, with the callbacks that decide by a metric."""

    schedule: Schedule
    evaluations: Calendar
    callbacks: list[Callback]
    objectives: dict[str, Objective]
    """By what goes by them."""

    @classmethod
    def at(cls, context: WorkerContext) -> Self:
        plan, state, timeline = context.plan, context.learner.state, context.timeline
        wanted, lr = plan.spec.callbacks, plan.spec.optimizer.lr
        schedule = planned_schedule(plan, timeline, _fault)
        callbacks: list[Callback] = []
        objectives = {BEST_WEIGHTS: plan.best_objective, BEST_CHECKPOINTS: plan.objective}
        warmup = _warmup(plan, timeline)
        if spec := wanted.reduce_lr_on_plateau:
            objectives[ReduceLrOnPlateau.name] = watched = plan.watched(spec)
            steps = range(warmup + 1, timeline.last_step + 1)
            plateau = ReduceLrOnPlateau(spec, watched, lr, schedule, steps, state, context.emit)
            schedule = plateau.schedule
            callbacks.append(plateau)
        if stopping := plan.early_stopping:
            objectives[EarlyStopping.name] = watched = plan.stopping_objective
            callbacks.append(
                EarlyStopping(stopping, watched, lambda: state.progress.step <= warmup)
            )
        return cls(schedule, _evaluations(plan, timeline), callbacks, objectives)

    def adopt(self, context: WorkerContext, score_best: Callable[[], dict[str, Any]]) -> None:
        """Reconcile a restored state with the present objectives, and record what is inexact.

        All ranks must call it.
        """
        progress = context.learner.state.progress
        reasons: list[str] = []
        step = progress.step
        if progress.has_trained and not progress.objectives:
            reasons += self._new_rules(context.plan, context.timeline, step)
        changed = adopt_objectives(progress, self.objectives, score_best)
        # A changed key of the config has been reported already.
        if progress.inexact or progress.stop_reason or step >= context.timeline.last_step:
            return
        if name := next((each.name for each in self.callbacks if each.name in changed), None):
            reasons.append(
                f"{self.objectives[name].metric} changed its meaning after step {step:,}"
            )
        closing = progress.best_step == step and not self.evaluations.is_due(step)
        if closing and context.plan.delivers_best:
            reasons.append(f"the best weights come from the closing evaluation of step {step:,}")
        for reason in reasons:
            progress.inexact.append(reason)
            context.emit("inexact", reason=reason, message=f"The run is not exact: {reason}.")

    def _new_rules(self, plan: Plan, timeline: Timeline, step: int) -> Iterator[str]:
        """How the rest of a run from before 0.2.0 may differ from what it would have been."""
        due = self.evaluations.next_due(step)
        if self.callbacks and due and due <= _warmup(plan, timeline):
            yield f"the warm-up stopped using up patience after step {step:,}"
        if plan.restores_best and not plan.spec.open_ended:
            yield f"restore_best came to hold at the run's full length after step {step:,}"


def _warmup(plan: Plan, timeline: Timeline) -> int:
    return plan.spec.schedule.warmup.steps(timeline.steps_per_epoch) or 0


def _fault(key: str, reason: str) -> Exception:
    """Make an error that saves the steps that are done, as a refusal would not."""
    return ValueError(f"{key}: {reason}")


def planned_schedule(
    plan: Plan, timeline: Timeline, failure: Callable[[str, str], Exception] = refuse
) -> Schedule:
    """The learning-rate factor by step, without the reductions that depend on metrics."""
    wanted, lr = plan.spec.callbacks, plan.spec.optimizer.lr
    schedule = build_schedule(plan.spec.schedule, timeline.last_step, timeline.steps_per_epoch)
    if wanted.lr_milestones:
        schedule = with_milestones(schedule, wanted.lr_milestones, lr, timeline)
    if wanted.lr_function:
        schedule = with_function(schedule, plan.functions["lr_function", "function"], lr, failure)
    return schedule


def _evaluations(plan: Plan, timeline: Timeline) -> Calendar:
    every, listed = plan.spec.eval_every, plan.spec.callbacks.evaluate_at
    if listed is None:
        return Calendar(timeline, every)
    lists = frozenset(listed.epochs), frozenset(listed.steps)
    return Calendar(timeline, None if listed.only else every, *lists)


def check(plan: Plan, problems: Problems) -> None:
    """Refuse settings of these callbacks that do not fit the built run."""
    wanted = plan.spec.callbacks
    if wanted.lr_function:
        with problems.collect():
            schedule = planned_schedule(plan, plan.timeline)
            reach = 0 if plan.spec.open_ended else plan.timeline.last_step - 1
            for step in sorted({1 + reach * n // _TRIED_STEPS for n in range(_TRIED_STEPS + 1)}):
                schedule(step)
    on_exit = wanted.on_request_exit
    if on_exit and on_exit.config_file and Path(on_exit.config_file).is_dir():
        problems.add("callbacks.on_request_exit.config_file", "It is a folder. Name a JSON file.")
    if plan.dataset.valid is None:
        hooks = wanted.hooks.functions if wanted.hooks else {}
        needy = {
            "evaluate_at": wanted.evaluate_at and not wanted.monitoring,
            "on_request_exit.evaluate": on_exit and on_exit.evaluate,
            **{f"hooks.{event}": True for event in hooks if event.startswith("on_eval")},
        }
        for key in filter(needy.get, needy):
            problems.add(
                f"callbacks.{key}", "It needs a validation set, and data.valid gives none."
            )


def notices(plan: Plan) -> Iterator[str]:
    """Notes on keys that will do nothing. They are allowed, as short trials have such keys."""
    wanted, timeline = plan.spec.callbacks, plan.timeline
    last = timeline.last_step
    if wanted.evaluate_at:
        first = _evaluations(plan, timeline).next_due(timeline.origin_step)
        if first is None or first > last:
            yield "the run ends before any evaluation that callbacks.evaluate_at lists."
    milestones = wanted.lr_milestones
    if milestones and (milestones.at[0].steps(timeline.steps_per_epoch) or 0) >= last:
        yield "the run ends before the first of callbacks.lr_milestones.at."
    plateau = wanted.reduce_lr_on_plateau
    if plateau and plateau.min_lr >= plan.spec.optimizer.lr:
        yield "callbacks.reduce_lr_on_plateau.min_lr leaves no room below optimizer.lr."


def in_worker(context: WorkerContext) -> list[Callback]:
    """Build the hooks. They come last, so that `on_train_end` follows the final save."""
    plan, learner = context.plan, context.learner
    if (spec := plan.spec.callbacks.hooks) is None:
        return []
    functions = {event: plan.functions["hooks", event] for event in spec.functions}
    timeline, group, heartbeat = context.timeline, context.group, context.heartbeat
    run_dir = context.run.known_as
    return [
        Hooks(spec, functions, timeline, learner.state, learner.model, group, heartbeat, run_dir)
    ]
