"""The metrics that a run goes by, and which way is better."""

from trainer.data import Dataset
from trainer.engine.objective import Objective
from trainer.errors import Problems, did_you_mean
from trainer.spec.callbacks.deciders import TRAIN_LOSS, MonitoringSpec
from trainer.spec.run import RunSpec
from trainer.tasks import Task

VALID = "valid/"
TEST = "test/"


def objective_for(spec: RunSpec, task: Task, callback: MonitoringSpec | None = None) -> Objective:
    """The run's own, or the one that a callback watches."""
    metric, direction = spec.objective.metric, spec.objective.direction
    if callback and callback.monitor not in (None, metric):
        metric, direction = str(callback.monitor), "auto"
    if callback and callback.direction != "auto":
        direction = callback.direction
    natural = (_directions(task) | {TRAIN_LOSS: False})[metric]
    higher_is_better = natural if direction == "auto" else direction == "maximize"
    min_gain = abs(callback.min_delta) if callback else 0.0
    return Objective(metric, higher_is_better, min_gain, task.meaning(metric.partition("/")[2]))


def check_metrics(spec: RunSpec, task: Task, dataset: Dataset) -> None:
    """Refuse a metric that the run will never produce."""
    evaluated = [*_directions(task)]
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
    if dataset.valid is None and spec.checkpoint.best:
        problems.add("checkpoint.best", "It needs a validation set, and data.valid gives none.")
    problems.raise_if_any()


def _directions(task: Task) -> dict[str, bool]:
    return {VALID + name: higher for name, higher in task.directions().items()}
