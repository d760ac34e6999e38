"""The callbacks that steer a run."""

from dataclasses import dataclass
from typing import Self

from trainer.build.plan import Plan
from trainer.build.station import Station
from trainer.callbacks.early_stopping import EarlyStopping
from trainer.callbacks.hooks import Hooks
from trainer.callbacks.learning_rate import ReduceLrOnPlateau, with_function, with_milestones
from trainer.engine.callback import Callback
from trainer.engine.timeline import Calendar, Timeline
from trainer.errors import Problems
from trainer.optim.schedules import Schedule, build_schedule


@dataclass(frozen=True)
class Steering:
    schedule: Schedule
    evaluations: Calendar
    callbacks: list[Callback]

    @classmethod
    def at(cls, station: Station) -> Self:
        plan, state, timeline = station.plan, station.learner.state, station.timeline
        wanted, lr = plan.spec.callbacks, plan.spec.optimizer.lr
        schedule = planned_schedule(plan, timeline)
        callbacks: list[Callback] = []
        if spec := wanted.reduce_lr_on_plateau:
            plateau = ReduceLrOnPlateau(spec, plan.watched(spec), lr, state, station.emit)
            schedule = plateau.over(schedule)
            callbacks.append(plateau)
        if plan.early_stopping:
            callbacks.append(EarlyStopping(plan.early_stopping, plan.stopping_objective))
        return cls(schedule, _evaluations(plan, timeline), callbacks)


def planned_schedule(plan: Plan, timeline: Timeline) -> Schedule:
    """As far as it is known before the run."""
    wanted, lr = plan.spec.callbacks, plan.spec.optimizer.lr
    schedule = build_schedule(plan.spec.schedule, timeline.last_step, timeline.steps_per_epoch)
    if wanted.lr_milestones:
        schedule = with_milestones(schedule, wanted.lr_milestones, lr, timeline)
    if wanted.lr_function:
        schedule = with_function(schedule, plan.functions["lr_function", "function"], lr)
    return schedule


def _evaluations(plan: Plan, timeline: Timeline) -> Calendar:
    every, listed = plan.spec.eval_every, plan.spec.callbacks.evaluate_at
    if listed is None:
        return Calendar(timeline, every)
    lists = frozenset(listed.epochs), frozenset(listed.steps)
    return Calendar(timeline, None if listed.only else every, *lists)


def check(plan: Plan, problems: Problems) -> None:
    wanted = plan.spec.callbacks
    if wanted.lr_function:
        with problems.collect():
            planned_schedule(plan, plan.timeline)(1)
    if plan.dataset.valid is None:
        hooks = wanted.hooks.functions if wanted.hooks else {}
        needy = {
            "evaluate_at": wanted.evaluate_at and not wanted.monitoring,
            "on_request_exit.evaluate": wanted.on_request_exit and wanted.on_request_exit.evaluate,
            **{f"hooks.{event}": True for event in hooks if event.startswith("on_eval")},
        }
        for key in filter(needy.get, needy):
            problems.add(
                f"callbacks.{key}", "It needs a validation set, and data.valid gives none."
            )


def in_worker(station: Station) -> list[Callback]:
    """Hooks come last in the loop's list, so that `on_train_end` follows the final save."""
    plan, learner = station.plan, station.learner
    if (spec := plan.spec.callbacks.hooks) is None:
        return []
    functions = {event: plan.functions["hooks", event] for event in spec.functions}
    timeline, group, pulse, run = station.timeline, station.group, station.pulse, station.run
    return [Hooks(spec, functions, timeline, learner.state, learner.model, group, pulse, run.path)]
