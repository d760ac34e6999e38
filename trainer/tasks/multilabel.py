"""Any number of classes for each example."""

import json
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.runtime.calling import Outputs
from trainer.schema.task import SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Answers, Losses, Task
from trainer.tasks.cross_entropy import focused
from trainer.tasks.diagnostics import hits
from trainer.tasks.f_scores import MEANS, PER_CLASS, RECALL_WEIGHTS, Counts
from trainer.tasks.ranking import RANKINGS, per_class
from trainer.tasks.scoring import mean
from trainer.tasks.supervised import SupervisedTask
from trainer.tasks.weights import as_tensor, presence_weights, weights_meaning


class _Tally:
    """The columns that `Multilabel` made."""

    def __init__(self, columns: Tensor, weights: Tensor | None) -> None:
        self.weights = weights
        self.logits, true = columns.chunk(2, dim=1)
        self.true, self.predicted = true > 0, self.logits > 0

    def measure(self, name: str) -> Tensor:
        weights, parts = self.weights, (self.true & self.predicted, self.true, self.predicted)
        if name in _NUMBERS:
            return _NUMBERS[name](self)
        if measure := (MEANS | PER_CLASS).get(name):
            sums = (p.sum(dim=0) if weights is None else weights @ p.double() for p in parts)
            return measure(Counts(*sums))
        if name in _BY_EXAMPLE:
            by_example = Counts(*(part.sum(dim=1) for part in parts))
            return mean(by_example.each(_BY_EXAMPLE[name]), weights)
        each = per_class(RANKINGS[name.removesuffix("_per_class")], self.logits, self.true, weights)
        return each.nanmean() if name in RANKINGS else each


_NUMBERS: dict[str, Callable[[_Tally], Tensor]] = {
    "accuracy": lambda tally: mean((tally.true == tally.predicted).all(dim=1), tally.weights),
    "hamming": lambda tally: mean(tally.true != tally.predicted, tally.weights).mean(),
}
_BY_EXAMPLE = {f"{name}_samples": weight for name, weight in RECALL_WEIGHTS.items()}
_LISTS = [*PER_CLASS, *(f"{name}_per_class" for name in RANKINGS)]


class Multilabel(SupervisedTask):
    """Outputs are a logit for each class, and targets a zero or a one for each."""

    name = "multilabel"
    own_losses = ("cross_entropy", "focal")
    lower_is_better = ("hamming",)
    trivial_predictor = "the classes that most examples have"

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        wanted = spec.class_weights
        self._weights = (
            presence_weights(wanted, self.target.classes, self.counts) if wanted else None
        )

    def known_metrics(self) -> list[str]:
        return [*_NUMBERS, *MEANS, *_BY_EXAMPLE, *RANKINGS, *_LISTS]

    def default_metrics(self) -> list[str]:
        return ["accuracy", "f1_micro", *(["f1_macro"] if self.counts.has_rare_class else [])]

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        if outputs.shape[1:] != (self.target.width,):
            raise self.wrong_shape(outputs)
        return outputs

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        return self.members_loss(outputs.unsqueeze(1), targets)

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        true = targets[:, None].to(members).expand_as(members)
        weights = None if self._weights is None else as_tensor(self._weights, members)
        binary_cross_entropy = functional.binary_cross_entropy_with_logits
        if self.loss == "focal":
            each = binary_cross_entropy(members, true, reduction="none")
            each = focused(each, self.spec.focal_gamma)
            each = each if weights is None else each * torch.where(true > 0, weights, 1)
        else:
            if smoothing := self.spec.label_smoothing:
                true = true * (1 - smoothing) + smoothing / 2
            each = binary_cross_entropy(members, true, pos_weight=weights, reduction="none")
        return each.mean(dim=-1).mean(dim=1)

    def loss_arguments(self, outputs: Outputs, targets: Tensor) -> tuple[Outputs, Tensor]:
        return outputs, targets.float()

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.cat([outputs.double(), targets.double()], dim=1)

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        tally = _Tally(columns, weights)
        found: dict[str, Any] = {name: tally.measure(name) for name in self.own_metrics}
        for metric in self.user_metrics:
            given = tally.logits.sigmoid() if metric.takes_probabilities else tally.predicted.long()
            found[metric.name] = metric(tally.true.long(), given, weights)
        return found

    def decode(self, outputs: Tensor) -> Answers:
        classes = self.target.classes
        probabilities = zip(classes, outputs.sigmoid().unbind(dim=1), strict=True)
        return {
            "prediction": [_joined(list(compress(classes, row))) for row in (outputs > 0).tolist()],
            **{f"probability_{name}": column for name, column in probabilities},
        }

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        counts = self.counts
        present = torch.tensor(counts.by_class or [0] * self.target.width, dtype=torch.float64)
        # Half an example, so that no answer is impossible.
        logits = (present.clamp(min=0.5) / (counts.examples - present).clamp(min=0.5)).log()
        if for_loss and self._weights:  # the answer with the least loss leans to the heavy classes
            return logits + logits.new_tensor(self._weights).log()
        return logits

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        tally = _Tally(rows[:, 1:], None)
        return {} if rows.isnan().any() else hits(tally.true, tally.predicted)

    def meaning(self, metric: str) -> str:
        return super().meaning(metric) + (
            weights_meaning(self._weights) if metric == "loss" else ""
        )


def _joined(names: list[str]) -> str:
    """An example's classes, as a label column may hold them."""
    if any(";" in name for name in names):
        return json.dumps(names, ensure_ascii=False)
    return ";".join(names)


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Multilabel(spec, data)
