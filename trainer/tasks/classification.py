"""One class out of several, for each example or for each place of its target."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.runtime.calling import Outputs
from trainer.schema.task import SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Answers, Losses, Task
from trainer.tasks.cross_entropy import cross_entropy
from trainer.tasks.diagnostics import confusion
from trainer.tasks.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts
from trainer.tasks.positive import positive_class
from trainer.tasks.ranking import RANKINGS, per_class
from trainer.tasks.scoring import mean
from trainer.tasks.supervised import SupervisedTask
from trainer.tasks.user_functions import UserMetric
from trainer.tasks.weights import as_tensor, example_weights, weights_meaning


class _Tally:
    """The columns that `Classification` made, and the counts that metrics share."""

    def __init__(self, columns: Tensor, weights: Tensor | None, places: int, classes: int) -> None:
        columns = columns.reshape(len(columns) * places, -1)
        labelled = columns[:, 1] >= 0
        columns = columns[labelled]
        self.weights = None if weights is None else weights.repeat_interleave(places)[labelled]
        self.class_count = classes
        self.surprises = columns[:, 0]
        self.true, self.predicted, self.rank = columns[:, 1:4].long().unbind(dim=1)
        self.log_odds = columns[:, 4:]

    @cached_property
    def confusion(self) -> Tensor:
        """Counts, with a row for each true class."""
        size = self.class_count
        return (self.true * size + self.predicted).bincount(self.weights, size**2).view(size, size)

    def top(self, k: int) -> Tensor:
        return mean(self.rank < k, self.weights)

    @property
    def counts(self) -> Counts:
        cells = self.confusion
        return Counts(cells.diagonal(), cells.sum(dim=1), cells.sum(dim=0))

    def ranked(self, name: str) -> Tensor:
        """A ranking metric of each class against the rest."""
        true = self.true[:, None] == torch.arange(self.class_count)
        return per_class(RANKINGS[name], self.log_odds, true, self.weights)


def _log_odds(log_probabilities: Tensor) -> Tensor:
    """Order examples as probabilities do, without all rounding to 1 for a sure model."""
    top = log_probabilities.argmax(dim=1, keepdim=True)
    all_but_top = log_probabilities.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True)
    return log_probabilities - (-log_probabilities.exp()).log1p().scatter(1, top, all_but_top)


_NUMBERS: dict[str, Callable[[_Tally], Tensor]] = {
    "accuracy": lambda tally: tally.top(1),
    "balanced_accuracy": lambda tally: (tally.counts.right.double() / tally.counts.true).nanmean(),
    "perplexity": lambda tally: mean(tally.surprises, tally.weights).exp(),
}
_LISTS = [*PER_CLASS, *(f"{name}_per_class" for name in RANKINGS), "confusion_matrix"]
_OF_POSITIVE_CLASS = (*RECALL_WEIGHTS, *RANKINGS)
"""With two classes these are about the positive one. With more they are means over the classes."""


class Classification(SupervisedTask):
    """Outputs are logits, and targets are class numbers. A negative target is left out."""

    name = "classification"
    own_losses = ("cross_entropy", "focal")
    lower_is_better = ("perplexity",)

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        classes, counts = self.target.classes, self.counts
        self.trivial_predictor = "the commonest class" if counts.by_class else "the first class"
        wanted = spec.class_weights
        self._weights = example_weights(wanted, classes, counts) if wanted else None
        self._positive = None
        if len(classes) == 2:
            self._positive = positive_class(spec.positive_class, classes, counts)
        if self._user_specs or any(name in _OF_POSITIVE_CLASS for name in self.own_metrics):
            self.positive_class = self._positive

    def known_metrics(self) -> list[str]:
        top = [f"top_{k}" for k in range(1, self.target.width + 1)]
        return [*_NUMBERS, *MEANS, *RANKINGS, *_LISTS, *top]

    def default_metrics(self) -> list[str]:
        if not self.counts.has_rare_class:
            return ["accuracy"]
        shown = ["recall", "f1", "average_precision"] if self.target.width == 2 else ["f1_macro"]
        return ["balanced_accuracy", "accuracy", *shown]

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        """With the classes last. They may also come before the target's axes, as in torch."""
        shape = self.target.shape if targets is None else targets.shape[1:]
        if outputs.shape[1:] == (self.target.width, *shape):
            return outputs.movedim(1, -1) if shape else outputs
        if outputs.shape[1:] == (*shape, self.target.width):
            return outputs
        raise self.wrong_shape(outputs)

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        if targets.ndim == 1:
            return self._weighted(cross_entropy(outputs, targets.long(), self.spec), targets)
        labelled, classes = targets.flatten(1) >= 0, targets.clamp(min=0).long().flatten()
        each = self._weighted(cross_entropy(outputs.flatten(0, -2), classes, self.spec), classes)
        return torch.where(labelled, each.view(labelled.shape), 0).sum(dim=1), labelled.sum(dim=1)

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        true = targets[:, None].expand(members.shape[:2])
        each = cross_entropy(members.flatten(0, 1), true.flatten(), self.spec)
        return self._weighted(each.view(true.shape).mean(dim=1), targets)

    def loss_arguments(self, outputs: Outputs, targets: Tensor) -> tuple[Outputs, Tensor]:
        return outputs, targets.long()

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits, labels = outputs.flatten(0, -2), targets.long().reshape(-1, 1)
        true, log_probabilities = labels.clamp(min=0), logits.double().log_softmax(dim=1)
        own = logits.gather(1, true)
        # A tie goes to the earlier class, as it does in `argmax`.
        earlier = torch.arange(self.target.width, device=logits.device) < true
        rank = ((logits > own) | ((logits == own) & earlier)).sum(dim=1, keepdim=True)
        parts = [-log_probabilities.gather(1, true), labels, logits.argmax(1, keepdim=True), rank]
        if self._needs_odds:
            # Rounded, so that the last bit of a softmax does not break ties.
            parts.append(_log_odds(log_probabilities).float())
        return torch.cat([part.double() for part in parts], dim=1)

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        tally = self._tally(columns, weights)
        own = {name: self._own_metric(name, tally) for name in self.own_metrics}
        return own | {metric.name: self._user_metric(metric, tally) for metric in self.user_metrics}

    def decode(self, outputs: Tensor) -> Answers:
        classes, best = self.target.classes, outputs.argmax(dim=-1)
        if best.ndim > 1:
            return {"prediction": best, "probability": outputs.softmax(dim=-1).amax(dim=-1)}
        probabilities = zip(classes, outputs.softmax(dim=1).unbind(dim=1), strict=True)
        return {
            "prediction": [classes[at] for at in best.tolist()],
            **{f"probability_{name}": column for name, column in probabilities},
        }

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        logits = self.counts.log_shares(self.target.width)
        if for_loss and self._weights:  # the answer with the least loss leans to the heavy classes
            logits = logits + logits.new_tensor(self._weights).log()
        return logits.view(-1, *[1] * len(self.target.shape)).expand(-1, *self.target.shape)

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        if rows.isnan().any():
            return {}
        tally = self._tally(rows[:, 1:], None)
        return confusion(tally.true, tally.predicted, self.target.width)

    def meaning(self, metric: str) -> str:
        if self._positive is not None and metric in _OF_POSITIVE_CLASS:
            return f"of class {self._positive}"
        return super().meaning(metric) + (
            weights_meaning(self._weights) if metric == "loss" else ""
        )

    @cached_property
    def _needs_odds(self) -> bool:
        ranks = any(name.startswith(tuple(RANKINGS)) for name in self.own_metrics)
        return ranks or any(metric.takes_probabilities for metric in self.user_metrics)

    def _tally(self, columns: Tensor, weights: Tensor | None) -> _Tally:
        return _Tally(columns, weights, math.prod(self.target.shape), self.target.width)

    def _weighted(self, losses: Tensor, classes: Tensor) -> Tensor:
        if self._weights is None:
            return losses
        return losses * as_tensor(self._weights, losses).index_select(0, classes)

    def _own_metric(self, name: str, tally: _Tally) -> Tensor:
        positive = self._positive
        if name in _NUMBERS:
            return _NUMBERS[name](tally)
        if name in RECALL_WEIGHTS and positive is not None:
            return MEANS[name](tally.counts.of(positive))
        if measure := (MEANS | PER_CLASS).get(name):
            return measure(tally.counts)
        if name in RANKINGS:
            each = tally.ranked(name)
            return each.nanmean() if positive is None else each[positive]
        if name.startswith("top_"):
            return tally.top(int(name.removeprefix("top_")))
        if name == "confusion_matrix":
            return tally.confusion
        return tally.ranked(name.removesuffix("_per_class"))

    def _user_metric(self, metric: UserMetric, tally: _Tally) -> Any:
        """Classes go by their numbers. Of two, the positive one is 1, as scikit-learn expects."""
        true, predicted, positive = tally.true, tally.predicted, self._positive
        if positive is not None:
            true, predicted = (true == positive).long(), (predicted == positive).long()
        if metric.takes_probabilities:
            each = tally.log_odds.sigmoid()
            predicted = each / each.sum(dim=1, keepdim=True)
            predicted = predicted if positive is None else predicted[:, positive]
        return metric(true, predicted, tally.weights)


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Classification(spec, data)
