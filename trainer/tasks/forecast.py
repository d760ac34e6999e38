"""`task=forecast`: the next values of a series, or quantiles of them."""

from collections.abc import Mapping
from functools import partial
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import refuse
from trainer.runtime.calling import Forward, Outputs
from trainer.schema.task.base import LossSpec, SupervisedSpec
from trainer.signature import SCALE, DataInfo
from trainer.tasks.base import Answers, Batch, Losses
from trainer.tasks.regression.plain import POINT_LOSSES
from trainer.tasks.regression.quantiles import OF_INTERVALS, central_place, pinball
from trainer.tasks.supervised import SupervisedTask
from trainer.tasks.supervised.classes import as_tensor
from trainer.wording import counted

_OF_POINTS = ("mae", "mse", "rmse", "mase", "standardized_mae", "standardized_mse")
_SUMS = 6
"""The leading `columns`, which are sums over the horizon."""


class Forecast(SupervisedTask):
    """Compares `[examples, horizon, levels]` with standardized targets. A NaN among those is left
    out, and every other value counts alike."""

    name = "forecast"
    own_losses = (*POINT_LOSSES, "quantile")
    lower_is_better = (*_OF_POINTS, "pinball", "interval_width")

    def __init__(self, spec: SupervisedSpec, data: DataInfo) -> None:
        self.levels = list(spec.levels)
        self._central = central_place(self.levels)
        super().__init__(spec, data)
        (self._horizon,) = self.target.shape

    def known_metrics(self) -> list[str]:
        return [*_OF_POINTS, *self._of_quantiles()]

    def default_metrics(self) -> list[str]:
        return ["mase", "mae", "rmse", "standardized_mse", *self._of_quantiles()]

    def _of_quantiles(self) -> list[str]:
        return ["pinball", *OF_INTERVALS * (len(self.levels) > 1)] if self.levels else []

    def higher_is_better(self, metric: str) -> bool | None:
        return None if metric == "coverage" else super().higher_is_better(metric)

    def meaning(self, metric: str) -> str:
        by_levels = self.levels and metric in ("loss", *self._of_quantiles())
        own = f"at levels {self.levels}" if by_levels else super().meaning(metric)
        season = f", in seasons of {self.target.season}" * (metric == "mase")
        return f"{own} over {counted(self._horizon, 'step')}{season}".lstrip()

    def shaped(self, outputs: Tensor, targets: Tensor | None) -> Tensor:
        shape = (self._horizon, max(1, len(self.levels)))
        if outputs.shape[1:] not in (shape, (shape[0] * shape[1],)):
            raise self.wrong_shape(outputs, f"outputs of shape {[*shape[: 1 + bool(self.levels)]]}")
        outputs = outputs.reshape(len(outputs), *shape)
        return outputs if outputs.requires_grad else outputs.sort(dim=-1).values

    def own_loss(self, outputs: Tensor, targets: Tensor) -> Losses:
        errors, known = _errors(outputs, targets)
        if self.levels:
            each = pinball(errors, self.levels)
        else:
            each = POINT_LOSSES[str(self.loss)](errors, torch.zeros_like(errors), reduction="none")
        return each.mean(dim=2).sum(dim=1), known.sum(dim=1).to(each.dtype)

    def score(self, outputs: Outputs, batch: Batch) -> Tensor:
        return torch.cat([super().score(outputs, batch), batch[SCALE].double()], dim=1)

    def columns(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Sum over each horizon, in standardized units. A user's metric gets every value too."""
        errors, known = _errors(outputs.double(), targets)
        point, low, high = (errors[..., at] for at in (self._central, 0, -1))
        covered = known & (low <= 0) & (high >= 0)
        losses = pinball(errors, self.levels or [0.5]).mean(dim=2)
        each = known, point.abs(), point.square(), losses, covered, high - low
        sums = [values.double().sum(dim=1, keepdim=True) for values in each]
        whole = [known.double(), targets.double().nan_to_num(), point] if self._user_specs else []
        return torch.cat([*sums, *whole], dim=1)

    def measure(self, columns: Tensor, weights: Tensor | None) -> dict[str, Any]:
        counts, absolute, squared, losses, covered, width = columns[:, :_SUMS].T
        mean, deviation, naive_error = columns[:, -3:].T
        sums = {
            "mae": absolute * deviation,
            "mse": squared * deviation.square(),
            "standardized_mae": absolute,
            "standardized_mse": squared,
            "pinball": losses * deviation,
            "coverage": covered,
            "interval_width": width * deviation,
        }
        found: dict[str, Any] = {name: each.sum() / counts.sum() for name, each in sums.items()}
        found["rmse"], scaled = found["mse"].sqrt(), naive_error > 0
        found["mase"] = (sums["mae"] / naive_error)[scaled].sum() / counts[scaled].sum()
        for metric in self.user_metrics:
            if metric.takes_probabilities:
                raise refuse(metric.key, f"{metric.name} takes probabilities, and not forecasts.")
            known, targets, errors = columns[:, _SUMS:-3].chunk(3, dim=1)
            pair = (
                each * deviation[:, None] + mean[:, None] for each in (targets, targets + errors)
            )
            true, predicted = (each[known > 0] for each in pair)
            found[metric.name] = metric(true, predicted, None)
        return {name: found[name] for name in self.metric_names}

    def decode(self, outputs: Tensor) -> Answers:
        """Give standardized values, as only the data knows each series' scale."""
        levels = {f"quantile_{level}": outputs[..., at] for at, level in enumerate(self.levels)}
        return {"prediction": outputs[..., self._central], **levels}

    @property
    def naive_predictors(self) -> Mapping[str, Forward]:
        last: Forward = partial(self._repeat, 1)
        if (season := self.target.season) == 1:
            return {"the last value": last}
        seasonal = f"the values of the last season ({season:,} steps)"
        return {seasonal: partial(self._repeat, season), "the last value": last}

    def _repeat(self, season: int, *args: Tensor, **named: Tensor) -> Tensor:
        """Repeat each place's latest value in the season. Intervals are those of a random walk."""
        (inputs,) = *args, *named.values()
        values, known = inputs[:, 0].double(), inputs[:, 1] > 0
        places = torch.arange(1, values.shape[1] + 1) * known
        places = functional.pad(places, (-values.shape[1] % season, 0))
        latest = places.view(len(places), -1, season).amax(dim=1) - 1
        ahead = torch.arange(self._horizon)
        points = values.gather(1, latest % values.shape[1])[:, ahead % season, None]
        if not self.levels:
            return points
        pairs = known[:, season:] & known[:, :-season]
        changes = (values[:, season:] - values[:, :-season]).square() * pairs
        variances = (changes.sum(dim=1) / pairs.sum(dim=1).clamp(min=1))[:, None]
        normal = as_tensor([NormalDist().inv_cdf(level) for level in self.levels], points)
        return points + (variances * (ahead // season + 1)).sqrt()[..., None] * normal


def _errors(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The outputs less the targets, with 0 where a target is missing, and where none is."""
    known = ~targets.isnan()
    errors = outputs - torch.where(known, targets, 0)[..., None].to(outputs.dtype)
    return errors * known[..., None], known


def build(spec: SupervisedSpec, data: DataInfo) -> Forecast:
    assert data.target is not None
    if isinstance(spec.loss, LossSpec):
        raise refuse("task.loss", "A forecast's loss is mse, mae, huber or quantile.")
    if spec.levels != (levels := tuple(data.target.quantiles)):
        predicts = f"the quantiles {[*levels]}" if levels else "no quantiles"
        raise refuse("task.loss", f"This run's model predicts {predicts}. Use a new run_dir.")
    return Forecast(spec, data)
