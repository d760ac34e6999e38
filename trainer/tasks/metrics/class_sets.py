"""Metrics of predictions that each choose any number of classes."""

import torch
from torch import Tensor

from trainer.tasks.metrics.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts
from trainer.tasks.metrics.means import mean
from trainer.tasks.metrics.ranking import RANKINGS, RANKINGS_PER_CLASS, per_class

_BY_EXAMPLE = {f"{name}_samples": weight for name, weight in RECALL_WEIGHTS.items()}
NAMES = ("accuracy", "hamming", *MEANS, *_BY_EXAMPLE, *RANKINGS, *PER_CLASS, *RANKINGS_PER_CLASS)


class ClassSets:
    """All the predictions of a split, with a column for each class."""

    def __init__(self, logits: Tensor, true: Tensor, weights: Tensor | None) -> None:
        self.logits, self.weights = logits, weights
        self.true, self.predicted = true > 0, logits > 0
        self._counted = self.true & self.predicted, self.true, self.predicted

    def measure(self, name: str) -> Tensor:
        weights, counted = self.weights, self._counted
        if name == "accuracy":
            return mean((self.true == self.predicted).all(dim=1), weights)
        if name == "hamming":
            return mean(self.true != self.predicted, weights).mean()
        if measure := (MEANS | PER_CLASS).get(name):
            sums = (c.sum(dim=0) if weights is None else weights @ c.double() for c in counted)
            return measure(Counts(*sums))
        if name in _BY_EXAMPLE:
            by_example = Counts(*(part.sum(dim=1) for part in counted))
            return mean(by_example.each(_BY_EXAMPLE[name]), weights)
        each = per_class(name, self.logits, self.true, weights)
        return each.nanmean() if name in RANKINGS else each

    def hits(self) -> list[list[int]]:
        """Count for each class: [rightly predicted, true, predicted]."""
        return torch.stack([part.sum(dim=0) for part in self._counted], dim=1).tolist()
