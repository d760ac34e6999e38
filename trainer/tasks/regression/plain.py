"""Regression that predicts one number for each place of the label."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import refuse
from trainer.schema.task.base import LossSpec, SupervisedSpec
from trainer.signature import DataInfo
from trainer.tasks.base import Answers, Batch, Losses
from trainer.tasks.metrics.numbers import METRICS, residuals, worst
from trainer.tasks.supervised import SupervisedTask

_DIGITS = 7  # what float32 holds
POINT_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}


class Regression(SupervisedTask):
    """Predicts numbers. A built-in loss sees them standardized, and metrics in their own units."""

    name = "regression"
    own_losses = (*POINT_LOSSES, "quantile")
    lower_is_better: tuple[str, ...] = ("mae", "mse", "rmse")
    trivial_predictor = "the mean"

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        super().__init__(spec, data)
        if isinstance(self.loss, LossSpec) and (self.target.mean, self.target.scale) != (0, 1):
            raise refuse(
                "task.loss",
                "Your own loss gets labels in their own units, and this run's model has learnt "
                "standardized ones. Use a new run_dir.",
            )
        self._log_rates = spec.outputs == "log_rates"

    def known_metrics(self) -> list[str]:
        return list(METRICS)

    def default_metrics(self) -> list[str]:
        return ["mae", "rmse", "r2"]

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        """Give the outputs the target's shape, if they have it or are as many numbers in a row."""
        shape = self.target.shape
        if outputs.shape[1:] not in (shape, (math.prod(shape),)) or not outputs.ndim:
            wanted = f"outputs of shape {[*shape]}" if shape else "1 output"
            hint = "The label was read as numbers. If it is classes, set task.type=classification."
            raise self.wrong_shape(outputs, wanted, hint if outputs.ndim == len(shape) + 2 else "")
        return outputs.reshape(len(outputs), *shape)

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        each = POINT_LOSSES[str(self.loss)](outputs, targets.to(outputs.dtype), reduction="none")
        return each.flatten(1).mean(dim=1) if each.ndim > 1 else each

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        predicted = members.squeeze(2)
        return self.own_loss(predicted, targets[:, None].expand_as(predicted))

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predicted = outputs.double().exp() if self._log_rates else outputs.double()
        true, scale = targets.double(), self.target.scale
        return torch.stack([(predicted - true) * scale, true * scale + self.target.mean], dim=1)

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        errors, labels = columns.chunk(2, dim=1)
        names = filter(METRICS.__contains__, self.own_metrics)
        found: dict[str, Any] = {name: METRICS[name](errors, labels, weights) for name in names}
        for metric in self.user_metrics:
            if metric.takes_probabilities:
                raise refuse(
                    metric.key, f"{metric.name} takes probabilities, and this is regression."
                )
            found[metric.name] = metric(labels.squeeze(1), (labels + errors).squeeze(1), weights)
        return found

    def decode(self, outputs: Tensor) -> Answers:
        target = self.target
        values = (outputs.exp() if self._log_rates else outputs) * target.scale + target.mean
        if values.ndim > 1 or isinstance(self.loss, LossSpec):
            return {"prediction": values}
        # Digits are counted from the label's spread, which may be far smaller than its mean.
        decimals = _DIGITS - math.floor(math.log10(target.scale))
        return {"prediction": [round(value, decimals) for value in values.tolist()]}

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        centre = (self.target.centre - self.target.mean) / self.target.scale
        outputs = torch.full(self.target.shape, centre, dtype=torch.float64)
        return outputs.log() if self._log_rates else outputs

    def trivial_metrics(self, labels: Batch) -> dict[str, Any]:
        found = super().trivial_metrics(labels)
        # A bag is scored on the rows that gave the mean, whose R² is then 0 and not -2e-16.
        return found | {"r2": 0.0} if abs(found.get("r2") or 1) < 1e-9 else found

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        errors, labels = rows[:, 1:].chunk(2, dim=1)
        found = residuals(errors.flatten(), labels.flatten())
        return found and found | {"worst": worst(errors, labels, rows[:, 0])}
