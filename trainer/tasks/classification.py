"""`task=classification`: one class out of several, for each example or each place of its target."""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from trainer.runtime.calling import Outputs
from trainer.schema.task.base import SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Answers, Losses, Task
from trainer.tasks.metrics import confusion
from trainer.tasks.metrics.calibration import CALIBRATION
from trainer.tasks.metrics.classes import (
    NAMES,
    OF_POSITIVE_CLASS,
    OF_PROBABILITIES,
    ClassChoices,
    choice_columns,
)
from trainer.tasks.metrics.thresholds import best_of
from trainer.tasks.supervised.classes import (
    as_tensor,
    example_weights,
    mean_log_odds,
    positive_class,
)
from trainer.tasks.supervised.cross_entropy import cross_entropy
from trainer.tasks.supervised.threshold import ThresholdTask
from trainer.tasks.supervised.user_functions import UserMetric

_LEAST_PROBABILITY = 1e-12  # a sigmoid rounds to 0 or 1, whose log odds are not finite
_MOST_CLASSES_FOR_CURVES = 20


class Classification(ThresholdTask[ClassChoices]):
    """Chooses a class from a logit for each. Targets are class numbers; a negative one is left out.

    Under torch's binary losses, two classes may have one output, which stands for the second.
    """

    name = "classification"
    own_losses = ("cross_entropy", "focal")
    lower_is_better = ("perplexity", *CALIBRATION)
    of_decisions = confusion.NAMES

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        classes, counts = self.target.classes, self.counts
        self.trivial_predictor = "the commonest class" if counts.by_class else "the first class"
        if spec.class_weights:
            self.class_weights = example_weights(spec.class_weights, classes, counts)
        self._binary = len(classes) == 2 and spec.outputs in ("log_odds", "probabilities")
        self._gives_probability = self._binary and spec.outputs == "probabilities"
        if len(classes) == 2:
            stored = self.target.decision  # an export has no config that names the class
            named = classes[stored.positive] if stored and stored.positive is not None else None
            self._positive = positive_class(spec.positive_class or named, classes, counts)
        is_about_one = any(name in OF_POSITIVE_CLASS for name in self.own_metrics)
        if is_about_one or self._user_specs or spec.threshold or self.target.decision:
            self.positive_class = self._positive

    def known_metrics(self) -> list[str]:
        return [*NAMES, *(f"top_{k}" for k in range(1, self.target.width + 1))]

    def default_metrics(self) -> list[str]:
        if not self.counts.has_rare_class:
            return ["accuracy"]
        shown = ["recall", "f1", "average_precision"] if self.target.width == 2 else ["f1_macro"]
        return ["balanced_accuracy", "accuracy", *shown]

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        """Put the classes last. A model may also give them before the places, as torch does."""
        shape = self.target.shape if targets is None else targets.shape[1:]
        is_single = outputs.ndim > 0 and outputs.shape[1:] in (shape, (1, *shape), (*shape, 1))
        if self._binary and is_single:
            odds = outputs.reshape(len(outputs), *shape)
            odds = odds.double().logit(_LEAST_PROBABILITY) if self._gives_probability else odds
            return torch.stack([torch.zeros_like(odds), odds], dim=-1)
        if self._gives_probability:
            raise self.wrong_shape(
                outputs, f"probabilities {[*shape]}" if shape else "1 probability"
            )
        if outputs.shape[1:] == (self.target.width, *shape):
            return outputs.movedim(1, -1) if shape else outputs
        if outputs.shape[1:] == (*shape, self.target.width):
            return outputs
        wanted = f"{self.target.width:,} outputs"
        wanted += f" at each of {[*shape]}" if shape else ""
        hint = "For one logit, set task.loss._target_=torch.nn.BCEWithLogitsLoss."
        raise self.wrong_shape(
            outputs, wanted, hint if is_single and self.target.width == 2 else ""
        )

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        weights = self._weights_like(outputs)
        if targets.ndim == 1:
            return cross_entropy(outputs, targets.long(), self.spec, weights)
        labelled, classes = targets.flatten(1) >= 0, targets.clamp(min=0).long().flatten()
        each = cross_entropy(outputs.flatten(0, -2), classes, self.spec, weights)
        return torch.where(labelled, each.view(labelled.shape), 0).sum(dim=1), labelled.sum(dim=1)

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        logits, true = members.flatten(0, 1), targets[:, None].expand(members.shape[:2])
        weights = self._weights_like(members)
        if weights is None or self.spec.label_smoothing:
            each = cross_entropy(logits, true.flatten(), self.spec, weights)
            return each.view(true.shape).mean(dim=1)
        # Weighted after the mean, as the bits of stored runs depend on it.
        each = cross_entropy(logits, true.flatten(), self.spec)
        return each.view(true.shape).mean(dim=1) * weights.index_select(0, targets)

    def mean_outputs(self, members: Tensor) -> Tensor:
        shape, given = self.target.shape, members.shape[2:]
        if self._binary and given in (shape, (1, *shape), (*shape, 1)):
            return members.mean(dim=0) if self._gives_probability else mean_log_odds(members)
        classes = 2 if given == (self.target.width, *shape) else -1
        return members.log_softmax(dim=classes).logsumexp(dim=0) - math.log(len(members))

    def _call_user_loss(self, outputs: Outputs, targets: Tensor) -> tuple[Tensor, Tensor]:
        if not self._binary:
            return super()._call_user_loss(outputs, targets)
        main = self._main(outputs)
        first, second = self.shaped(main, targets).unbind(dim=-1)
        single = main.reshape(targets.shape) if self._gives_probability else second - first
        each = self._user_loss.unreduced(single, targets.clamp(min=0).to(single.dtype))
        labelled = targets.reshape(len(targets), -1) >= 0
        each = torch.where(labelled, each.reshape(labelled.shape), 0)
        return each.sum(dim=1), labelled.sum(dim=1).to(each.dtype)

    def torch_layout(self, outputs: Tensor) -> Tensor:
        return outputs.movedim(-1, 1)

    def loss_targets(self, targets: Tensor) -> Tensor:
        return targets.long()

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return choice_columns(outputs.flatten(0, -2), targets, self._needs_odds)

    def predictions(self, columns: Tensor, weights: Tensor | None) -> ClassChoices:
        """There is one for each place of a target, with its example's weight."""
        places = math.prod(self.target.shape)
        weights = None if weights is None else weights.repeat_interleave(places)
        columns = columns.reshape(len(columns) * places, -1)
        return ClassChoices(columns, weights, self.target.width, self._positive)

    def value_of(self, metric: str | UserMetric, predictions: ClassChoices) -> Any:
        if isinstance(metric, str):
            return predictions.measure(metric)
        # Of two classes, the positive one is 1, as scikit-learn expects.
        true, predicted, positive = predictions.true, predictions.predicted, self._positive
        if positive is not None:
            true, predicted = (true == positive).long(), (predicted == positive).long()
        if metric.takes_probabilities:
            each = predictions.probabilities()
            predicted = each if positive is None else each[:, positive]
        return metric(true, predicted, predictions.weights)

    def best_cut(self, predictions: ClassChoices, cuts: Tensor, name: str, sign: int) -> Tensor:
        if name in self._user_names:
            return super().best_cut(predictions, cuts, name, sign)
        return best_of(cuts, sign * predictions.measure_at(name, cuts))

    def decode(self, outputs: Tensor) -> Answers:
        classes, best = self.target.classes, outputs.argmax(dim=-1)
        if (cut := self.cut) is not None and (yes := self._positive) is not None:
            best = torch.where(outputs[..., yes] - outputs[..., 1 - yes] > cut, yes, 1 - yes)
        if best.ndim > 1:
            chosen = outputs.softmax(dim=-1).gather(-1, best[..., None])[..., 0]
            return {"prediction": best, "probability": chosen}
        probabilities = zip(classes, outputs.softmax(dim=1).unbind(dim=1), strict=True)
        return {
            "prediction": [classes[at] for at in best.tolist()],
            **{f"probability_{name}": column for name, column in probabilities},
        }

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        logits = self.counts.log_shares(self.target.width, self.class_weights if for_loss else None)
        if self._gives_probability:
            return logits[1].exp().expand(self.target.shape)
        return logits.view(-1, *[1] * len(self.target.shape)).expand(-1, *self.target.shape)

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        if rows.isnan().any():
            return {}
        choices = self.decided(rows[:, 1:], rows[:, 0])
        found: dict[str, Any] = {"confusion": choices.confusion_cells()}
        if not self.target.shape:
            found |= {"worst": choices.worst(), **(choices.curves() if self._needs_odds else {})}
        return found

    def meaning(self, metric: str) -> str:
        if self._positive is not None and metric in OF_POSITIVE_CLASS:
            return f"of class {self._positive}"
        return super().meaning(metric)

    @cached_property
    def _needs_odds(self) -> bool:
        has_curves = not self.target.shape and self.target.width <= _MOST_CLASSES_FOR_CURVES
        if has_curves or self.spec.threshold or self.target.decision:
            return True
        is_needed = any(name in OF_PROBABILITIES for name in self.own_metrics)
        return is_needed or any(metric.takes_probabilities for metric in self.user_metrics)

    def _weights_like(self, outputs: Tensor) -> Tensor | None:
        return None if self.class_weights is None else as_tensor(self.class_weights, outputs)


def build(spec: SupervisedSpec, data: DataInfo) -> Task:
    return Classification(spec, data)
