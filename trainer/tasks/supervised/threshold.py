"""`task.threshold`: the probability above which a class is predicted."""

import copy
import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Self

import torch
from torch import Tensor

from trainer.errors import refuse
from trainer.schema.task import ObjectiveSpec
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import DataInfo, Decision
from trainer.tasks.base import Batch
from trainer.tasks.metrics.thresholds import D, candidates, cross_fitted, search
from trainer.tasks.scoring import as_json
from trainer.tasks.supervised import SupervisedTask
from trainer.tasks.supervised.user_functions import UserMetric

THRESHOLD = "threshold"
"""What a validation logs its choice as, beside its metrics."""


class ThresholdTask(SupervisedTask, Generic[D]):
    """A task of classes, whose yes or no may go by a threshold that is set, stored or chosen.

    While it has an objective to choose by, it scores a validation set. Each part of that is decided
    at the threshold that suits the others, so that its metrics stay held out.
    """

    of_decisions: Sequence[str]
    """The built-in metrics that depend on a threshold."""
    _positive: int | None = None
    """Of two classes, the one whose probability is compared."""

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        self._stored = self.target.decision
        self._goal: tuple[str, int] | None = None
        """The metric to choose by, and the sign that makes it a gain."""

    @abstractmethod
    def predictions(self, columns: Tensor, weights: Tensor | None) -> D:
        """Gather a split's predictions, as they are with no threshold."""

    @abstractmethod
    def value_of(self, metric: str | UserMetric, predictions: D) -> Any: ...

    @property
    def threshold(self) -> float | None:
        """None if the likelier side wins, or the threshold is yet to be chosen."""
        if isinstance(self.spec.threshold, float):
            return self.spec.threshold
        if (stored := self._stored) is None:
            return None
        return stored.threshold if stored.positive == self._positive else 1 - stored.threshold

    @property
    def decision(self) -> Decision | None:
        """The threshold, as it is stored with a result or an export."""
        if isinstance(self.spec.threshold, float):
            return Decision(self.spec.threshold, self._positive)
        return self._stored

    @property
    def cut(self) -> float | None:
        """The threshold as log odds."""
        threshold = self.threshold
        return None if threshold is None else math.log(threshold) - math.log1p(-threshold)

    def choosing_by(self, objective: ObjectiveSpec) -> Self:
        """Return the task that scores a validation set, under `task.threshold=auto`."""
        name = objective.metric.removeprefix("valid/")
        users = [each.name for each in self.user_metrics if not each.takes_probabilities]
        if name not in (*self.of_decisions, *users):
            raise refuse(
                "task.threshold",
                f"auto chooses by objective.metric, and {objective.metric} does not depend on a "
                "threshold. Set one that does: objective.metric=valid/f1 task.metrics=[f1].",
            )
        higher = self.higher_is_better(name) if name in users else name not in self.lower_is_better
        if objective.direction != "auto":
            higher = objective.direction == "maximize"
        task = copy.copy(self)
        task._goal, task._stored = (name, 1 if higher else -1), None
        return task

    def after_validation(self, metrics: Mapping[str, Any]) -> Self:
        if self._goal is None:
            return self
        task, chosen = copy.copy(self), metrics.get(THRESHOLD) or 0.5
        task._goal, task._stored = None, Decision(chosen, self._positive, self._goal[0])
        return task

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        predictions = self.decided(columns, weights)
        found = {name: self.value_of(name, predictions) for name in self.own_metrics}
        found |= {metric.name: self.value_of(metric, predictions) for metric in self.user_metrics}
        return found | {THRESHOLD: self._choose(predictions).sigmoid()} if self._goal else found

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        plain = copy.copy(self)  # the trivial predictor keeps its one answer
        plain.spec = self.spec.model_copy(update={"threshold": None})
        plain._goal = plain._stored = None
        return SupervisedTask.trivial_metrics(plain, labels)

    def decided(self, columns: Tensor, weights: Tensor | None) -> D:
        """Gather a split's predictions, as they are at the threshold."""
        predictions = self.predictions(columns, weights)
        if self._goal:
            return cross_fitted(predictions, self._choose)
        if (cut := self.cut) is None:
            return predictions
        return predictions.decided(torch.tensor(cut, dtype=torch.float64))

    def best_cut(self, predictions: D, cuts: Tensor, name: str, sign: int) -> Tensor:
        """Find the one of `cuts` at which a metric, times `sign`, is highest."""
        metric = next((each for each in self.user_metrics if each.name == name), name)

        def gain(cut: Tensor) -> float:
            value = as_json(self.value_of(metric, predictions.decided(cut)))
            return math.nan if value is None else sign * value

        return search(cuts, gain)

    def _choose(self, predictions: D) -> Tensor:
        assert self._goal is not None
        return self.best_cut(predictions, candidates(predictions), *self._goal)
