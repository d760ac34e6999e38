"""Metrics of predictions that each choose any number of classes."""

from typing import Any, Self

import torch
from torch import Tensor

from trainer.tasks.metrics import confusion
from trainer.tasks.metrics.calibration import CALIBRATION, calibration_error
from trainer.tasks.metrics.curves import ranking_curves, reliability
from trainer.tasks.metrics.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts
from trainer.tasks.metrics.means import mean, worst_rows
from trainer.tasks.metrics.ranking import RANKINGS, RANKINGS_PER_CLASS, per_class

_BY_EXAMPLE = {f"{name}_samples": weight for name, weight in RECALL_WEIGHTS.items()}
OF_DECISIONS = (*confusion.NAMES, "hamming", *_BY_EXAMPLE)
"""The numbers that depend on a threshold."""
NAMES = (*OF_DECISIONS, *CALIBRATION, *RANKINGS, *PER_CLASS, *RANKINGS_PER_CLASS)


class ClassSets:
    """All the predictions of a split, with a column for each class."""

    def __init__(
        self, odds: Tensor, true: Tensor, weights: Tensor | None, cuts: Tensor | float = 0
    ) -> None:
        self.odds, self.weights = odds, weights
        self.positives, self.predicted = true > 0, odds > cuts
        self._counted = self.positives & self.predicted, self.positives, self.predicted

    def measure(self, name: str) -> Tensor:
        weights, true = self.weights, self.positives
        if name == "accuracy":
            return mean((true == self.predicted).all(dim=1), weights)
        if name == "hamming":
            return mean(true != self.predicted, weights).mean()
        if measure := (MEANS | PER_CLASS).get(name):
            return measure(Counts(*map(self._sums, self._counted)))
        if name in _BY_EXAMPLE:
            by_example = Counts(*(part.sum(dim=1) for part in self._counted))
            return mean(by_example.each(_BY_EXAMPLE[name]), weights)
        if name in confusion.NAMES:
            return self._mean_over_classes(name)
        if name == "brier":
            return mean((self.odds.sigmoid() - true.double()).square(), weights).mean()
        if name == "ece":
            columns = zip(self.odds.sigmoid().T, true.T, strict=True)
            return torch.stack([calibration_error(*column, weights) for column in columns]).mean()
        each = per_class(name, self.odds, true, weights)
        return each.nanmean() if name in RANKINGS else each

    def take(self, chosen: Tensor) -> Self:
        weights = None if self.weights is None else self.weights[chosen]
        return type(self)(self.odds[chosen], self.positives[chosen], weights)

    def decided(self, cuts: Tensor) -> Self:
        return type(self)(self.odds, self.positives, self.weights, cuts[..., None])

    def hits(self) -> list[list[int]]:
        """Count for each class: [rightly predicted, true, predicted]."""
        return torch.stack([part.sum(dim=0) for part in self._counted], dim=1).tolist()

    def curves(self) -> dict[str, Any]:
        odds, true, count = self.odds, self.positives, self.odds.shape[1]
        weights = None if self.weights is None else self.weights.repeat_interleave(count)
        return {
            "curves": ranking_curves(odds, true, self.weights, range(count)),
            "reliability": reliability(odds.sigmoid().flatten(), true.flatten(), weights),
        }

    def worst(self) -> list[dict[str, Any]]:
        """List the examples whose wrong decisions were the most, and the surest."""
        distances = (self.odds.sigmoid() - self.positives.double()).abs()
        sizes = (distances * (self.positives != self.predicted)).sum(dim=1)
        sets = {"true": self.positives, "predicted": self.predicted}
        return [
            {"row": row} | {name: each[row].nonzero()[:, 0].tolist() for name, each in sets.items()}
            for row in worst_rows(sizes, self.weights)
        ]

    def _sums(self, flags: Tensor) -> Tensor:
        return flags.sum(dim=0) if self.weights is None else self.weights @ flags.double()

    def _mean_over_classes(self, name: str) -> Tensor:
        """Average a metric of two classes over the classes that are present or predicted."""
        sides = [(~flags, flags) for flags in (self.positives, self.predicted)]
        sums = [self._sums(true & predicted) for true in sides[0] for predicted in sides[1]]
        cells = torch.stack(sums, dim=1)
        seen = cells[:, 1:].sum(dim=1) > 0
        return confusion.of_confusion(name, cells[seen].view(-1, 2, 2)).mean()
