"""Any number of classes for each example."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.rundir.files import finite_or_none
from trainer.tasks.base import by_member
from trainer.tasks.choices import Menu
from trainer.tasks.diagnostics import hits
from trainer.tasks.ranking import auc
from trainer.tasks.weights import Weights, as_tensor

_PRECISION, _F1, _RECALL = 0.0, 0.5, 1.0
_EACH_CLASS, _EACH_EXAMPLE, _POOLED = (0,), (1,), (0, 1)


class _Tally:
    """The rows that `Multilabel.score` made."""

    def __init__(self, scores: Tensor) -> None:
        self.loss = scores[:, 0].mean()
        self.logits, true = scores[:, 1:].chunk(2, dim=1)
        self.true, self.predicted = true > 0, self.logits > 0

    def weighted_hits(self, recall_weight: float, over: tuple[int, ...]) -> Tensor:
        """The harmonic mean of recall and precision with this weight. 0/0 is 0."""
        true, predicted = self.true.double(), self.predicted.double()
        total = recall_weight * true.sum(dim=over) + (1 - recall_weight) * predicted.sum(dim=over)
        return ((true * predicted).sum(dim=over) / total).nan_to_num(0.0)

    def auc_per_class(self) -> Tensor:
        return torch.stack(list(map(auc, self.logits.unbind(dim=1), self.true.unbind(dim=1))))


_Metric = Callable[[_Tally], Tensor]

_NUMBERS: dict[str, _Metric] = {
    "loss": lambda tally: tally.loss,
    "accuracy": lambda tally: (tally.true == tally.predicted).all(dim=1).double().mean(),
    "hamming": lambda tally: (tally.true != tally.predicted).double().mean(),
    "precision": lambda tally: tally.weighted_hits(_PRECISION, _EACH_CLASS).mean(),
    "recall": lambda tally: tally.weighted_hits(_RECALL, _EACH_CLASS).mean(),
    "f1": lambda tally: tally.weighted_hits(_F1, _EACH_CLASS).mean(),
    "precision_samples": lambda tally: tally.weighted_hits(_PRECISION, _EACH_EXAMPLE).mean(),
    "recall_samples": lambda tally: tally.weighted_hits(_RECALL, _EACH_EXAMPLE).mean(),
    "f1_samples": lambda tally: tally.weighted_hits(_F1, _EACH_EXAMPLE).mean(),
    "f1_micro": lambda tally: tally.weighted_hits(_F1, _POOLED),
    "auc": lambda tally: tally.auc_per_class().nanmean(),
}
_LISTS: dict[str, _Metric] = {
    "precision_per_class": lambda tally: tally.weighted_hits(_PRECISION, _EACH_CLASS),
    "recall_per_class": lambda tally: tally.weighted_hits(_RECALL, _EACH_CLASS),
    "f1_per_class": lambda tally: tally.weighted_hits(_F1, _EACH_CLASS),
    "auc_per_class": lambda tally: tally.auc_per_class(),
}
_LOWER_IS_BETTER = {"loss", "hamming"}


class Multilabel:
    """Outputs are a logit for each class, and targets a zero or a one for each."""

    def __init__(self, class_count: int, metrics: Sequence[str], weights: Weights | None) -> None:
        self.output_width = class_count
        self._names = ["loss", *metrics]
        self._weights = weights

    @staticmethod
    def menu() -> Menu:
        return Menu("multilabel", ["cross_entropy"], [*_NUMBERS, *_LISTS], ["accuracy", "f1_micro"])

    def losses(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        losses = self._cross_entropy(by_member(outputs), targets[:, None]).mean(dim=1)
        return losses, torch.ones_like(losses)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        logits = outputs.double()
        losses = self._cross_entropy(logits, targets)
        return torch.cat([losses[:, None], logits, targets.double()], dim=1)

    def _cross_entropy(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean over the classes."""
        return functional.binary_cross_entropy_with_logits(
            logits,
            targets.to(logits).expand_as(logits),
            pos_weight=None if self._weights is None else as_tensor(self._weights, logits),
            reduction="none",
        ).mean(dim=-1)

    def metrics(self, scores: Tensor) -> dict[str, Any]:
        tally = _Tally(scores)
        if tally.loss.isnan():
            return dict.fromkeys(self._names)
        measures = _NUMBERS | _LISTS
        return {name: finite_or_none(measures[name](tally).tolist()) for name in self._names}

    def diagnose(self, scores: Tensor) -> dict[str, Any]:
        tally = _Tally(scores)
        return {} if tally.loss.isnan() else hits(tally.true, tally.predicted)

    def directions(self) -> dict[str, bool]:
        return {name: name not in _LOWER_IS_BETTER for name in self._names if name not in _LISTS}
