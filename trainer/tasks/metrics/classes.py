"""Metrics of predictions that each choose one class."""

from functools import cached_property

import torch
from torch import Tensor

from trainer.tasks.metrics.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts
from trainer.tasks.metrics.means import mean
from trainer.tasks.metrics.ranking import RANKINGS, RANKINGS_PER_CLASS, per_class

NAMES = (
    *("accuracy", "balanced_accuracy", "perplexity", *MEANS, *RANKINGS),
    *(*PER_CLASS, *RANKINGS_PER_CLASS, "confusion_matrix"),
)
"""Besides `top_K`."""
OF_POSITIVE_CLASS = (*RECALL_WEIGHTS, *RANKINGS)
"""With two classes these are about the positive one. With more they are means over the classes."""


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
        columns = columns[labelled]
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
        if name in RANKINGS or name in RANKINGS_PER_CLASS:
            true = self.true[:, None] == torch.arange(self._class_count)
            each = per_class(name, self._log_odds, true, self.weights)
            if name in RANKINGS_PER_CLASS:
                return each
            return each.nanmean() if positive is None else each[positive]
        cells = self._confusion
        counts = Counts(cells.diagonal(), cells.sum(dim=1), cells.sum(dim=0))
        if name == "balanced_accuracy":
            return (counts.right.double() / counts.true).nanmean()
        if name in RECALL_WEIGHTS and positive is not None:
            counts = counts.of(positive)
        return (MEANS | PER_CLASS)[name](counts)

    def probabilities(self) -> Tensor:
        """Return `[predictions, classes]`, if the rows were made `with_odds`."""
        each = self._log_odds.sigmoid()
        return each / each.sum(dim=1, keepdim=True)

    def confusion_cells(self) -> list[list[int]]:
        """List the cells of the confusion matrix that are not empty: [true, predicted, count]."""
        size = self._class_count
        cells, counts = (self.true * size + self.predicted).unique(return_counts=True)
        return torch.stack([cells // size, cells % size, counts], dim=1).tolist()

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
