"""Any number of classes for each example."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trainer.rundir.files import finite_or_none
from trainer.tasks.base import by_member
from trainer.tasks.choices import Menu
from trainer.tasks.diagnostics import hits
from trainer.tasks.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts
from trainer.tasks.ranking import RANKINGS, per_class
from trainer.tasks.weights import ClassCounts, Weights, as_tensor, loss_meaning


class _Tally:
    """The rows that `Multilabel.score` made."""

    def __init__(self, scores: Tensor) -> None:
        self.loss = scores[:, 0].mean()
        self.logits, true = scores[:, 1:].chunk(2, dim=1)
        self.true, self.predicted = true > 0, self.logits > 0

    def counts(self, over: int = 0) -> Counts:
        """For each class or, summed over axis 1, for each example."""
        parts = self.true & self.predicted, self.true, self.predicted
        return Counts(*(part.sum(dim=over) for part in parts))

    def measure(self, name: str) -> Tensor:
        if name in _NUMBERS:
            return _NUMBERS[name](self)
        if measure := (MEANS | PER_CLASS).get(name):
            return measure(self.counts())
        if name in _BY_EXAMPLE:
            return self.counts(over=1).each(_BY_EXAMPLE[name]).mean()
        each = per_class(RANKINGS[name.removesuffix("_per_class")], self.logits, self.true)
        return each.nanmean() if name in RANKINGS else each


_NUMBERS: dict[str, Callable[[_Tally], Tensor]] = {
    "loss": lambda tally: tally.loss,
    "accuracy": lambda tally: (tally.true == tally.predicted).all(dim=1).double().mean(),
    "hamming": lambda tally: (tally.true != tally.predicted).double().mean(),
}
_BY_EXAMPLE = {f"{name}_samples": weight for name, weight in RECALL_WEIGHTS.items()}
_LISTS = [*PER_CLASS, *(f"{name}_per_class" for name in RANKINGS)]
_LOWER_IS_BETTER = {"loss", "hamming"}


class Multilabel:
    """Outputs are a logit for each class, and targets a zero or a one for each."""

    positive_class = None
    trivial_predictor = "the classes that most examples have"

    def __init__(
        self, class_count: int, metrics: Sequence[str], counts: ClassCounts, weights: Weights | None
    ) -> None:
        self.output_width = class_count
        self._names = ["loss", *metrics]
        self._counts = counts
        self._weights = weights

    @staticmethod
    def menu(has_rare_class: bool) -> Menu:
        names = [*_NUMBERS, *MEANS, *_BY_EXAMPLE, *RANKINGS, *_LISTS]
        defaults = ["accuracy", "f1_micro", *(["f1_macro"] if has_rare_class else [])]
        return Menu("multilabel", ["cross_entropy"], names, defaults)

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
        return {name: finite_or_none(tally.measure(name).tolist()) for name in self._names}

    def diagnose(self, scores: Tensor) -> dict[str, Any]:
        tally = _Tally(scores)
        return {} if tally.loss.isnan() else hits(tally.true, tally.predicted)

    def directions(self) -> dict[str, bool]:
        return {name: name not in _LOWER_IS_BETTER for name in self._names if name not in _LISTS}

    def meaning(self, metric: str) -> str:
        return loss_meaning(self._weights) if metric == "loss" else ""

    def trivial_metrics(self, targets: NDArray[Any]) -> dict[str, Any]:
        def answering(logits: Tensor) -> dict[str, Any]:
            return self.metrics(self.score(logits.expand(len(targets), -1), torch.tensor(targets)))

        counts = self._counts
        present = torch.tensor(counts.by_class or [0] * self.output_width, dtype=torch.float64)
        # Half an example, so that no answer is impossible.
        logits = (present.clamp(min=0.5) / (counts.examples - present).clamp(min=0.5)).log()
        found = answering(logits)
        if self._weights is not None:  # the answer with the least loss leans to the heavy classes
            found["loss"] = answering(logits + logits.new_tensor(self._weights).log())["loss"]
        return found
