"""Metrics of predictions that each choose one class."""

from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from trainer.tasks.metrics import confusion
from trainer.tasks.metrics.calibration import CALIBRATION, calibration_error
from trainer.tasks.metrics.curves import ranking_curves, reliability
from trainer.tasks.metrics.f_scores import PER_CLASS, RECALL_WEIGHTS
from trainer.tasks.metrics.means import mean, worst_rows
from trainer.tasks.metrics.ranking import RANKINGS, RANKINGS_PER_CLASS, per_class

NAMES = (
    *(*confusion.NAMES, "perplexity", *CALIBRATION, *RANKINGS),
    *(*PER_CLASS, *RANKINGS_PER_CLASS, "confusion_matrix"),
)
"""Besides `top_K`."""
OF_POSITIVE_CLASS = (*RECALL_WEIGHTS, *RANKINGS)
"""With two classes these are about the positive one. With more they are means over the classes."""
OF_PROBABILITIES = (*CALIBRATION, *RANKINGS, *RANKINGS_PER_CLASS)
"""These need rows that were made `with_odds`."""


def choice_columns(logits: Tensor, labels: Tensor, with_odds: bool) -> Tensor:
    """Reduce `[predictions, classes]` and the true classes to the rows of `ClassChoices`."""
    labels = labels.long().reshape(-1, 1)
    true, log_probabilities = labels.clamp(min=0), logits.double().log_softmax(dim=1)
    own = logits.gather(1, true)
    # A tie goes to the earlier class, as it does in `argmax`.
    earlier = torch.arange(logits.shape[1], device=logits.device) < true
    rank = ((logits > own) | ((logits == own) & earlier)).sum(dim=1, keepdim=True)
    parts = [-log_probabilities.gather(1, true), labels, logits.argmax(1, keepdim=True), rank]
    if with_odds:
        # Rounded, so that the last bit of a softmax does not break ties.
        parts.append(_log_odds(log_probabilities).float())
    return torch.cat([part.double() for part in parts], dim=1)


class ClassChoices:
    """All the predictions of a split. Those with a negative label are left out."""

    def __init__(
        self, columns: Tensor, weights: Tensor | None, class_count: int, positive: int | None
    ) -> None:
        labelled = columns[:, 1] >= 0
        self._columns = columns = columns[labelled]
        self.weights = None if weights is None else weights[labelled]
        self.true, self.predicted, self._rank = columns[:, 1:4].long().unbind(dim=1)
        self._cross_entropies, self._log_odds = columns[:, 0], columns[:, 4:]
        self._class_count, self._positive = class_count, positive

    def measure(self, name: str) -> Tensor:
        positive = self._positive
        if name == "accuracy" or name.startswith("top_"):
            k = 1 if name == "accuracy" else int(name.removeprefix("top_"))
            return mean(self._rank < k, self.weights)
        if name == "perplexity":
            return mean(self._cross_entropies, self.weights).exp()
        if name == "confusion_matrix":
            return self._confusion
        if name == "brier":
            each = mean((self.probabilities() - self._one_hot().double()).square(), self.weights)
            return each.sum() if positive is None else each[positive]
        if name == "ece":
            return calibration_error(*self._claims(), self.weights)
        if name in RANKINGS or name in RANKINGS_PER_CLASS:
            each = per_class(name, self._log_odds, self._one_hot(), self.weights)
            if name in RANKINGS_PER_CLASS:
                return each
            return each.nanmean() if positive is None else each[positive]
        return confusion.of_confusion(name, self._confusion, positive)

    def probabilities(self) -> Tensor:
        """Return `[predictions, classes]`, if the rows were made `with_odds`."""
        each = self._log_odds.sigmoid()
        return each / each.sum(dim=1, keepdim=True)

    # Of two classes, at a threshold: see `thresholds.Decidable`.

    @property
    def odds(self) -> Tensor:
        return self._log_odds[:, self._positive]

    @property
    def positives(self) -> Tensor:
        return self.true == (self._positive or 0)

    def take(self, chosen: Tensor) -> Self:
        weights = None if self.weights is None else self.weights[chosen]
        return type(self)(self._columns[chosen], weights, 2, self._positive)

    def decided(self, cuts: Tensor) -> Self:
        columns, says_yes = self._columns.clone(), self.odds > cuts
        columns[:, 2] = says_yes if self._positive else ~says_yes
        columns[:, 3] = says_yes != self.positives
        return type(self)(columns, self.weights, 2, self._positive)

    def measure_at(self, name: str, cuts: Tensor) -> Tensor:
        """Compute one of `confusion.NAMES` at each of some ascending cuts."""
        first_no = torch.bucketize(self.odds.contiguous(), cuts)
        places = 2 * first_no + self.positives
        said_no = places.bincount(self.weights, 2 * len(cuts) + 2).view(-1, 2).cumsum(0)
        cells = torch.stack([said_no[:-1], said_no[-1] - said_no[:-1]], dim=2)
        return confusion.of_confusion(name, cells, positive=1)

    # For the report.

    def confusion_cells(self) -> list[list[int]]:
        """List the cells of the confusion matrix that are not empty: [true, predicted, count]."""
        size = self._class_count
        cells, counts = (self.true * size + self.predicted).unique(return_counts=True)
        return torch.stack([cells // size, cells % size, counts], dim=1).tolist()

    def curves(self) -> dict[str, Any]:
        """Trace the curves, if the rows were made `with_odds`."""
        classes = range(self._class_count) if self._positive is None else [self._positive]
        return {
            "curves": ranking_curves(self._log_odds, self._one_hot(), self.weights, classes),
            "reliability": reliability(*self._claims(), self.weights),
        }

    def worst(self) -> list[dict[str, Any]]:
        """List the errors that gave the true class the least probability."""
        sizes = torch.where(self.true != self.predicted, self._cross_entropies, 0)
        return [
            {
                "row": row,
                "true": int(self.true[row]),
                "predicted": int(self.predicted[row]),
                "probability": float((-self._cross_entropies[row]).exp()),
            }
            for row in worst_rows(sizes, self.weights)
        ]

    def _one_hot(self) -> Tensor:
        return self.true[:, None] == torch.arange(self._class_count)

    def _claims(self) -> tuple[Tensor, Tensor]:
        """The probability of the positive class, or else of the likeliest, and whether it came."""
        if self._positive is not None:
            return self.odds.sigmoid(), self.positives
        return self.probabilities().amax(dim=1), self._rank == 0

    @cached_property
    def _confusion(self) -> Tensor:
        """Counts, with a row for each true class."""
        size = self._class_count
        return (self.true * size + self.predicted).bincount(self.weights, size**2).view(size, size)


def _log_odds(log_probabilities: Tensor) -> Tensor:
    """Convert to log odds, which order examples alike but do not all round to 1 when sure."""
    top = log_probabilities.argmax(dim=1, keepdim=True)
    all_but_top = log_probabilities.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True)
    return log_probabilities - (-log_probabilities.exp()).log1p().scatter(1, top, all_but_top)
