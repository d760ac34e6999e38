"""One number for each example."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trainer.rundir.files import finite_or_none
from trainer.tasks.base import by_member
from trainer.tasks.choices import Menu
from trainer.tasks.diagnostics import residuals


def _r2(errors: Tensor, labels: Tensor) -> Tensor:
    if (labels == labels[:1]).all():
        return torch.tensor(torch.nan)
    return 1 - errors.square().sum() / (labels - labels.mean()).square().sum()


_LOSSES: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}
_METRICS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mae": lambda errors, _: errors.abs().mean(),
    "mse": lambda errors, _: errors.square().mean(),
    "rmse": lambda errors, _: errors.square().mean().sqrt(),
    "r2": _r2,
}


class Regression:
    """Outputs, targets and the loss are standardized; metrics are in the label's own units."""

    output_width = 1
    positive_class = None
    trivial_predictor = "the mean"

    def __init__(self, loss: str, metrics: Sequence[str], mean: float, scale: float) -> None:
        self._loss_name = loss
        self._loss = _LOSSES[loss]
        self._names = list(metrics)
        self._mean = mean
        self._scale = scale

    @staticmethod
    def menu() -> Menu:
        return Menu("regression", list(_LOSSES), list(_METRICS), ["mae", "rmse", "r2"])

    def losses(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        predicted = by_member(outputs).squeeze(2)
        true = targets[:, None].expand_as(predicted)
        losses = self._loss(predicted, true, reduction="none").mean(dim=1)
        return losses, torch.ones_like(losses)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        predicted, true = outputs.double().squeeze(1), targets.double()
        losses = self._loss(predicted, true, reduction="none")
        errors, labels = (predicted - true) * self._scale, true * self._scale + self._mean
        return torch.stack([losses, errors, labels], dim=1)

    def metrics(self, scores: Tensor) -> dict[str, Any]:
        losses, errors, labels = scores.unbind(dim=1)
        values = {name: _METRICS[name](errors, labels) for name in self._names}
        return {
            name: finite_or_none(value.item())
            for name, value in {"loss": losses.mean(), **values}.items()
        }

    def diagnose(self, scores: Tensor) -> dict[str, Any]:
        return residuals(errors=scores[:, 1], labels=scores[:, 2])

    def directions(self) -> dict[str, bool]:
        return {name: name == "r2" for name in ["loss", *self._names]}

    def meaning(self, metric: str) -> str:
        return self._loss_name if metric == "loss" else ""

    def trivial_metrics(self, targets: NDArray[Any]) -> dict[str, Any]:
        return self.metrics(self.score(torch.zeros(len(targets), 1), torch.tensor(targets)))
