"""`task.loss=quantile`: regression that predicts quantiles of the label, and so intervals."""

import math
from typing import Any

import torch
from torch import Tensor

from trainer.schema.task.base import SupervisedSpec
from trainer.signature import DataInfo, Target
from trainer.tasks.base import Answers, Losses
from trainer.tasks.metrics.means import mean
from trainer.tasks.regression.plain import Regression
from trainer.tasks.supervised.classes import as_tensor

OF_INTERVALS = ("coverage", "interval_width")


class QuantileRegression(Regression):
    """Predicts each level with the pinball loss. The median, or a lone level, is the prediction.

    The outputs have the levels on their last axis. They are sorted when they are not being
    trained, so that no interval has its ends the wrong way round.
    """

    lower_is_better = (*Regression.lower_is_better, "pinball", "interval_width")
    trivial_predictor = "the training labels' quantiles"

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        self.levels = list(spec.levels)
        self._central = central_place(self.levels)
        super().__init__(spec, data)

    def known_metrics(self) -> list[str]:
        return [*super().known_metrics(), "pinball", *OF_INTERVALS * (len(self.levels) > 1)]

    def default_metrics(self) -> list[str]:
        return ["pinball", *(("mae", *OF_INTERVALS) if len(self.levels) > 1 else ())]

    def higher_is_better(self, metric: str) -> bool | None:
        # Coverage is right at the distance of the outer levels, and not at either end.
        return None if metric == "coverage" else super().higher_is_better(metric)

    def meaning(self, metric: str) -> str:
        by_levels = metric in ("loss", "pinball", *OF_INTERVALS)
        return f"at levels {self.levels}" if by_levels else super().meaning(metric)

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        shape = (*self.target.shape, len(self.levels))
        if outputs.shape[1:] not in (shape, (math.prod(shape),)):
            raise self.wrong_shape(outputs, f"outputs of shape {[*shape]}, one for each level")
        outputs = outputs.reshape(len(outputs), *shape)
        return outputs if outputs.requires_grad else outputs.sort(dim=-1).values

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        errors = outputs - targets[..., None].to(outputs.dtype)
        return pinball(errors, self.levels).flatten(1).mean(dim=1)

    def members_loss(self, members: Tensor, targets: Tensor) -> Losses:
        return self.own_loss(members.unflatten(2, (*self.target.shape, -1)), targets[:, None])

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The columns of a plain regression, and then the mean of each measure of the levels."""
        errors = (outputs.double() - targets.double()[..., None]) * self.target.scale
        lowest, highest = errors[..., 0], errors[..., -1]
        covered = (lowest <= 0) & (highest >= 0)
        each = pinball(errors, self.levels).mean(dim=-1), covered, highest - lowest
        means = [
            values.double().reshape(len(targets), -1).mean(dim=1, keepdim=True) for values in each
        ]
        plain = super().columns(outputs[..., self._central], targets)
        return torch.cat([plain.reshape(len(targets), -1), *means], dim=1)

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        own = dict(zip(("pinball", *OF_INTERVALS), mean(columns[:, -3:], weights), strict=True))
        found = own | super().measure(columns[:, :-3], weights)
        return {name: found[name] for name in self.metric_names}

    def decode(self, outputs: Tensor) -> Answers:
        decode = super().decode
        each = [decode(level)["prediction"] for level in outputs.unbind(dim=-1)]
        named = {f"quantile_{level}": found for level, found in zip(self.levels, each, strict=True)}
        return {"prediction": each[self._central], **named}

    def trivial_outputs(self, for_loss: bool) -> Tensor:
        target = self.target
        labels = torch.tensor([*target.quantiles.values()], dtype=torch.float64)
        return ((labels - target.mean) / target.scale).expand(*target.shape, -1)

    def diagnose(self, rows: Tensor) -> dict[str, Any]:
        return super().diagnose(rows[:, :-3])


def pinball(errors: Tensor, levels: list[float]) -> Tensor:
    """Compute the pinball loss of predictions less targets, with the levels on the last axis."""
    return errors.relu() - as_tensor(levels, errors) * errors


def central_place(levels: list[float]) -> int:
    """Find the level that gives the prediction: the median, or else the only one."""
    return levels.index(0.5) if 0.5 in levels else 0


def quantile_keys(target: Target) -> dict[str, Any]:
    """Give the keys of `task` that a label's stored quantiles imply, as they shape the outputs."""
    return {"loss": "quantile", "quantiles": [*target.quantiles]} if target.quantiles else {}
