"""`task=multilabel`: any number of classes for each example."""

import json
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from trainer.schema.task.base import SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Answers, Losses, Task
from trainer.tasks.metrics.calibration import CALIBRATION
from trainer.tasks.metrics.class_sets import NAMES, OF_DECISIONS, ClassSets
from trainer.tasks.supervised.classes import as_tensor, mean_log_odds, presence_weights
from trainer.tasks.supervised.cross_entropy import focal
from trainer.tasks.supervised.threshold import ThresholdTask
from trainer.tasks.supervised.user_functions import UserMetric


class Multilabel(ThresholdTask[ClassSets]):
    """Predicts each class by a logit of its own. Targets are a zero or a one for each."""

    name = "multilabel"
    own_losses = ("cross_entropy", "focal")
    lower_is_better = ("hamming", *CALIBRATION)
    of_decisions = OF_DECISIONS
    trivial_predictor = "the classes that most examples have"

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        if wanted := spec.class_weights:
            self.class_weights = presence_weights(wanted, self.target.classes, self.counts)
        self._gives_probabilities = spec.outputs == "probabilities"

    def known_metrics(self) -> list[str]:
        return list(NAMES)

    def default_metrics(self) -> list[str]:
        return ["accuracy", "f1_micro", *(["f1_macro"] if self.counts.has_rare_class else [])]

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        if outputs.shape[1:] != (self.target.width,):
            raise self.wrong_shape(outputs, f"{self.target.width:,} outputs")
        return outputs

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        return self.members_loss(outputs.unsqueeze(1), targets)

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        true = targets[:, None].to(members).expand_as(members)
        weights = None if self.class_weights is None else as_tensor(self.class_weights, members)
        if self.loss == "focal":
            each = binary_cross_entropy_with_logits(members, true, reduction="none")
            each = focal(each, self.spec.focal_gamma)
            each = each if weights is None else each * torch.where(true > 0, weights, 1)
        else:
            if smoothing := self.spec.label_smoothing:
                true = true * (1 - smoothing) + smoothing / 2
            each = binary_cross_entropy_with_logits(
                members, true, pos_weight=weights, reduction="none"
            )
        return each.mean(dim=-1).mean(dim=1)

    def mean_outputs(self, members: Tensor) -> Tensor:
        return members.mean(dim=0) if self._gives_probabilities else mean_log_odds(members)

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return torch.cat([self._logits(outputs.double()), targets.double()], dim=1)

    def predictions(self, columns: Tensor, weights: Tensor | None) -> ClassSets:
        logits, true = columns.chunk(2, dim=1)
        return ClassSets(logits, true, weights)

    def value_of(self, metric: str | UserMetric, predictions: ClassSets) -> Any:
        if isinstance(metric, str):
            return predictions.measure(metric)
        odds, predicted = predictions.odds, predictions.predicted
        given = odds.sigmoid() if metric.takes_probabilities else predicted.long()
        return metric(predictions.positives.long(), given, predictions.weights)

    def decode(self, outputs: Tensor) -> Answers:
        classes, logits = self.target.classes, self._logits(outputs)
        probabilities = zip(classes, logits.sigmoid().unbind(dim=1), strict=True)
        predicted = (logits > (self.cut or 0)).tolist()
        return {
            "prediction": [_joined(list(compress(classes, row))) for row in predicted],
            **{f"probability_{name}": column for name, column in probabilities},
        }

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        counts = self.counts
        present = torch.tensor(counts.by_class or [0] * self.target.width, dtype=torch.float64)
        # Half an example, so that no answer is impossible.
        logits = (present.clamp(min=0.5) / (counts.examples - present).clamp(min=0.5)).log()
        if for_loss and self.class_weights:  # the least loss leans to the heavy classes
            return logits + logits.new_tensor(self.class_weights).log()
        return logits.sigmoid() if self._gives_probabilities else logits

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        if rows.isnan().any():
            return {}
        sets = self.decided(rows[:, 1:], rows[:, 0])
        return {"hits": sets.hits(), "worst": sets.worst(), **sets.curves()}

    def _logits(self, outputs: Tensor) -> Tensor:
        return outputs.logit() if self._gives_probabilities else outputs


def _joined(names: list[str]) -> str:
    """An example's classes, as a label column may hold them."""
    if any(";" in name for name in names):
        return json.dumps(names, ensure_ascii=False)
    return ";".join(names)


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Multilabel(spec, data)
