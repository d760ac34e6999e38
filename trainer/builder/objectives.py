"""The metrics that a run goes by, and which way is better."""

from collections.abc import Iterator

from trainer.data import Dataset
from trainer.engine.objective import Objective
from trainer.errors import Problem, Problems, did_you_mean, refuse
from trainer.schema.callbacks.deciders import TRAIN_LOSS, MonitoringSpec
from trainer.schema.run import RunSpec
from trainer.tasks import Task
from trainer.tasks.supervised.threshold import ThresholdTask

VALID = "valid/"
TEST = "test/"


def objective_for(spec: RunSpec, task: Task, callback: MonitoringSpec | None = None) -> Objective:
    """Build the run's objective, or the one that a callback watches."""
    metric, direction = spec.objective.metric, spec.objective.direction
    if callback and callback.monitor not in (None, metric):
        metric, direction = str(callback.monitor), "auto"
    if callback and callback.direction != "auto":
        direction = callback.direction
    natural = bool(task.higher_is_better(metric.partition("/")[2]))
    higher_is_better = natural if direction == "auto" else direction == "maximize"
    min_gain = abs(callback.min_delta) if callback else 0.0
    return Objective(metric, higher_is_better, min_gain, task.meaning(metric.partition("/")[2]))


def validating(spec: RunSpec, task: Task, has_valid: bool = True) -> Task:
    """Return the task that scores the validation set, which `task.threshold=auto` chooses on."""
    if not isinstance(task, ThresholdTask) or task.spec.threshold != "auto":
        return task
    if not has_valid:
        raise refuse("task.threshold", "auto needs a validation set, and data.valid gives none.")
    return task.choosing_by(spec.objective)


def numeric_metrics(task: Task) -> list[str]:
    """List what an evaluation gives as one number each, with the loss first."""
    return ["loss", *task.metric_names]


def check_metrics(spec: RunSpec, task: Task, dataset: Dataset) -> None:
    """Refuse a metric that the run will never produce."""
    evaluated = [VALID + name for name in numeric_metrics(task)]
    named = {"objective.metric": (spec.objective.metric, evaluated)} | {
        f"callbacks.{name}.monitor": (callback.monitor, [*evaluated, TRAIN_LOSS])
        for name, callback in spec.callbacks.monitoring.items()
    }
    problems = Problems()
    for key, (name, known) in named.items():
        if name is not None and name not in known:
            hint = did_you_mean(name if "/" in name else VALID + name, known)
            problems.add(
                key,
                f"No evaluation of this run gives that metric.{hint}\n"
                f"It has {', '.join(known)}; task.metrics adds others.",
            )
    problems.found += _unknown_directions(spec, task, evaluated)
    if dataset.valid is None and spec.checkpoint.best:
        problems.add("checkpoint.best", "It needs a validation set, and data.valid gives none.")
    problems.raise_if_any()


def _unknown_directions(spec: RunSpec, task: Task, evaluated: list[str]) -> Iterator[Problem]:
    own = spec.objective
    watched = {"objective": (own.metric, own.direction)} | {
        f"callbacks.{name}": (str(callback.monitor), callback.direction)
        for name, callback in spec.callbacks.monitoring.items()
        if callback.monitor not in (None, own.metric)
    }
    for node, (metric, direction) in watched.items():
        unknown = task.higher_is_better(metric.removeprefix(VALID)) is None
        if direction == "auto" and metric in evaluated and unknown:
            reason = f"Nothing says which way {metric} is better. Set it to minimize or maximize."
            yield Problem(f"{node}.direction", reason)
