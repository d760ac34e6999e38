"""One class out of several for each example."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trainer.rundir.files import finite_or_none
from trainer.tasks.choices import Menu
from trainer.tasks.diagnostics import confusion
from trainer.tasks.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts
from trainer.tasks.ranking import RANKINGS, per_class
from trainer.tasks.weights import ClassCounts, Weights, as_tensor, loss_meaning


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

    @property
    def counts(self) -> Counts:
        cells = self.confusion
        return Counts(cells.diagonal(), cells.sum(dim=1), cells.sum(dim=0))

    def ranked(self, name: str) -> Tensor:
        """Each class against the rest."""
        true = self.true[:, None] == torch.arange(self.class_count)
        return per_class(RANKINGS[name], self.log_odds, true)


def _log_odds(log_probabilities: Tensor) -> Tensor:
    """These order examples as probabilities do, but do not all round to 1 for a sure model."""
    top = log_probabilities.argmax(dim=1, keepdim=True)
    all_but_top = log_probabilities.scatter(1, top, -torch.inf).logsumexp(dim=1, keepdim=True)
    return log_probabilities - (-log_probabilities.exp()).log1p().scatter(1, top, all_but_top)


_NUMBERS: dict[str, Callable[[_Tally], Tensor]] = {
    "loss": lambda tally: tally.loss,
    "accuracy": lambda tally: tally.top(1),
    "balanced_accuracy": lambda tally: (tally.counts.right.double() / tally.counts.true).nanmean(),
    "perplexity": lambda tally: tally.surprise.exp(),
}
_LISTS = [*PER_CLASS, *(f"{name}_per_class" for name in RANKINGS), "confusion_matrix"]
_LOWER_IS_BETTER = {"loss", "perplexity"}
OF_POSITIVE_CLASS = (*RECALL_WEIGHTS, *RANKINGS)
"""With two classes these are about the positive one. With more they are means over the classes."""


class Classification:
    """Outputs are logits, and targets are class numbers."""

    def __init__(
        self,
        class_count: int,
        metrics: Sequence[str],
        counts: ClassCounts,
        weights: Weights | None,
        positive_class: int | None,
    ) -> None:
        self.output_width = class_count
        self.positive_class = positive_class
        self.trivial_predictor = "the commonest class" if counts.by_class else "the first class"
        self._counts = counts
        self._weights = weights
        self._names = ["loss", *metrics]
        self._needs_odds = any(name.startswith(tuple(RANKINGS)) for name in metrics)

    @staticmethod
    def menu(class_count: int, has_rare_class: bool = False) -> Menu:
        top = [f"top_{k}" for k in range(1, class_count + 1)]
        defaults = ["accuracy"]
        if has_rare_class:
            shown = ["recall", "f1", "average_precision"] if class_count == 2 else ["f1_macro"]
            defaults = ["balanced_accuracy", "accuracy", *shown]
        names = [*_NUMBERS, *MEANS, *RANKINGS, *_LISTS, *top]
        return Menu("classification", ["cross_entropy"], names, defaults)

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
        return {name: finite_or_none(self._measure(name, tally).tolist()) for name in self._names}

    def diagnose(self, scores: Tensor) -> dict[str, Any]:
        tally = _Tally(scores, self.output_width, self._weights)
        return (
            {} if tally.loss.isnan() else confusion(tally.true, tally.predicted, self.output_width)
        )

    def directions(self) -> dict[str, bool]:
        return {name: name not in _LOWER_IS_BETTER for name in self._names if name not in _LISTS}

    def meaning(self, metric: str) -> str:
        if metric == "loss":
            return loss_meaning(self._weights)
        if self.positive_class is None or metric not in OF_POSITIVE_CLASS:
            return ""
        return f"of class {self.positive_class}"

    def trivial_metrics(self, targets: NDArray[Any]) -> dict[str, Any]:
        def answering(logits: Tensor) -> dict[str, Any]:
            classes = torch.arange(self.output_width)
            rows = self.score(logits.expand(len(classes), -1), classes)
            return self.metrics(rows[torch.tensor(targets).long()])

        logits = self._counts.log_shares(self.output_width)
        found = answering(logits)
        if self._weights is not None:  # the answer with the least loss leans to the heavy classes
            found["loss"] = answering(logits + logits.new_tensor(self._weights).log())["loss"]
        return found

    def _measure(self, name: str, tally: _Tally) -> Tensor:
        positive = self.positive_class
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
