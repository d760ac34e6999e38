"""One class out of several for each example."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.rundir.files import finite_or_none
from trainer.tasks.choices import Menu
from trainer.tasks.diagnostics import confusion
from trainer.tasks.ranking import auc
from trainer.tasks.weights import Weights, as_tensor


class _Tally:
    """The rows that `Classification.score` made, and the counts that metrics share."""

    def __init__(self, scores: Tensor, class_count: int, weights: Weights | None) -> None:
        self.class_count = class_count
        self.true, self.predicted, self.rank = scores[:, 1:4].long().unbind(dim=1)
        self.log_odds = scores[:, 4:]
        self.surprise = scores[:, 0].mean()
        self.loss = self.surprise
        if weights is not None:
            self.loss = (scores[:, 0] * scores.new_tensor(weights)[self.true]).mean()

    @cached_property
    def confusion(self) -> Tensor:
        """Counts, with a row for each true class."""
        size = self.class_count
        return (self.true * size + self.predicted).bincount(minlength=size**2).view(size, size)

    def top(self, k: int) -> Tensor:
        return (self.rank < k).double().mean()

    def weighted_hits(self, recall_weight: float) -> Tensor:
        """Per class, the harmonic mean of recall and precision with this weight. 0/0 is 0."""
        counts = self.confusion.double()
        total = recall_weight * counts.sum(dim=1) + (1 - recall_weight) * counts.sum(dim=0)
        return (counts.diagonal() / total).nan_to_num(0.0)

    @cached_property
    def auc_per_class(self) -> Tensor:
        """Each class against the rest; NaN where either side has no example."""
        columns = self.log_odds.unbind(dim=1)
        return torch.stack([auc(column, self.true == at) for at, column in enumerate(columns)])

    def auc(self) -> Tensor:
        return self.auc_per_class[1] if self.class_count == 2 else self.auc_per_class.nanmean()


def _log_odds(log_probabilities: Tensor) -> Tensor:
    """These order examples as probabilities do, but do not all round to 1 for a sure model."""
    top = log_probabilities.argmax(dim=1, keepdim=True)
    all_but_top = log_probabilities.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True)
    return log_probabilities - (-log_probabilities.exp()).log1p().scatter(1, top, all_but_top)


_Metric = Callable[[_Tally], Tensor]

_NUMBERS: dict[str, _Metric] = {
    "loss": lambda tally: tally.loss,
    "accuracy": lambda tally: tally.top(1),
    "precision": lambda tally: tally.weighted_hits(0.0).mean(),
    "recall": lambda tally: tally.weighted_hits(1.0).mean(),
    "f1": lambda tally: tally.weighted_hits(0.5).mean(),
    "f2": lambda tally: tally.weighted_hits(0.8).mean(),
    "auc": lambda tally: tally.auc(),
    "perplexity": lambda tally: tally.surprise.exp(),
}
_LISTS: dict[str, _Metric] = {
    "precision_per_class": lambda tally: tally.weighted_hits(0.0),
    "recall_per_class": lambda tally: tally.weighted_hits(1.0),
    "f1_per_class": lambda tally: tally.weighted_hits(0.5),
    "f2_per_class": lambda tally: tally.weighted_hits(0.8),
    "auc_per_class": lambda tally: tally.auc_per_class,
    "confusion_matrix": lambda tally: tally.confusion,
}
_LOWER_IS_BETTER = {"loss", "perplexity"}


class Classification:
    """Outputs are logits, and targets are class numbers."""

    def __init__(
        self, class_count: int, metrics: Sequence[str], weights: Weights | None = None
    ) -> None:
        self._weights = weights
        self.output_width = class_count
        self._names = ["loss", *metrics]
        self._needs_odds = any(name.startswith("auc") for name in metrics)

    @staticmethod
    def menu(class_count: int) -> Menu:
        top = [f"top_{k}" for k in range(1, class_count + 1)]
        return Menu("classification", ["cross_entropy"], [*_NUMBERS, *_LISTS, *top], ["accuracy"])

    def losses(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if outputs.dim() == 3:
            true = targets[:, None].expand(outputs.shape[:2])
            logits = outputs.float().flatten(0, 1)
            each = functional.cross_entropy(logits, true.flatten(), reduction="none")
            losses = each.view(true.shape).mean(dim=1)
        else:
            losses = functional.cross_entropy(outputs.float(), targets, reduction="none")
        if self._weights is not None:
            losses = losses * as_tensor(self._weights, losses).index_select(0, targets)
        return losses, torch.ones_like(losses)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        true = targets[:, None]
        log_probabilities = outputs.double().log_softmax(dim=1)
        own = outputs.gather(1, true)
        # A tie goes to the earlier class, as it does in `argmax`.
        earlier = torch.arange(self.output_width, device=outputs.device) < true
        rank = ((outputs > own) | ((outputs == own) & earlier)).sum(dim=1, keepdim=True)
        parts = [-log_probabilities.gather(1, true), true, outputs.argmax(1, keepdim=True), rank]
        if self._needs_odds:
            # Rounded, so that the last bit of a softmax does not break ties.
            parts.append(_log_odds(log_probabilities).float())
        return torch.cat([part.double() for part in parts], dim=1)

    def metrics(self, scores: Tensor) -> dict[str, Any]:
        tally = _Tally(scores, self.output_width, self._weights)
        if tally.loss.isnan():  # NaN outputs rank no class above another
            return dict.fromkeys(self._names)
        return {name: finite_or_none(_measure(name, tally).tolist()) for name in self._names}

    def diagnose(self, scores: Tensor) -> dict[str, Any]:
        tally = _Tally(scores, self.output_width, self._weights)
        return (
            {} if tally.loss.isnan() else confusion(tally.true, tally.predicted, self.output_width)
        )

    def directions(self) -> dict[str, bool]:
        return {name: name not in _LOWER_IS_BETTER for name in self._names if name not in _LISTS}


def _measure(name: str, tally: _Tally) -> Tensor:
    if name.startswith("top_"):
        return tally.top(int(name.removeprefix("top_")))
    return (_NUMBERS | _LISTS)[name](tally)
