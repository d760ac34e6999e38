"""Forecasts a series from its own history, whatever its level and its scale."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.schema.model.forecaster import ForecasterSpec
from trainer.signature import Advice, SeriesInputs, Signature

_PATTERNS = 6
_RECENT_STEPS = 8
# Adam moves all weights alike, so these factors set how fast each part learns. The few weights
# that mix patterns settle first, and a short series stops early before the many can overfit it.
_SHARED_GAIN, _STEP_GAIN, _DENSE_GAIN = 3.0, 0.5, 0.15
_SMALLEST_VARIANCE = 1e-12
_BATCH_SIZES = ((2_000, 64), (200_000, 128), (math.inf, 512))
_FEWEST_STEPS_BETWEEN, _MOST_STEPS_BETWEEN = 10, 500
_LONGEST_RUN = 20_000


class Forecaster(nn.Module):
    """Standardizes each history by itself, forecasts, and undoes that scaling.

    It starts as the forecast of the last value. To that it adds a mix of simple patterns, a linear
    layer over the history, and a network with one hidden layer.
    """

    def __init__(self, spec: ForecasterSpec, inputs: SeriesInputs, levels: Sequence[float]) -> None:
        super().__init__()
        context, self.horizon, self.season = inputs.shape[1], inputs.horizon, inputs.season
        self.levels = count = max(1, len(levels))
        self.mix = nn.Parameter(torch.zeros(_PATTERNS, 1))
        self.mix_by_step = nn.Parameter(torch.zeros(_PATTERNS, self.horizon))
        self.linear = _zeroed(nn.Linear(context, self.horizon))
        self.hidden = nn.Linear(context, spec.width) if spec.width else None
        if self.hidden:
            nn.init.normal_(self.hidden.weight)
            self.gaps = _zeroed(nn.Linear(context, spec.width, bias=False))
            self.dropout = nn.Dropout(spec.dropout)
            self.head = _zeroed(nn.Linear(spec.width, self.horizon * count))
        self.normal = [NormalDist().inv_cdf(level) for level in levels]
        if levels:
            self.walk = nn.Parameter(torch.zeros(1))
            self.spread = nn.Parameter(torch.zeros(2, 1, count))
            self.spread_by_step = nn.Parameter(torch.zeros(2, self.horizon, count))

    def forward(self, inputs: Tensor) -> Tensor:
        """From `[examples, 2, context]` to `[examples, horizon, levels]`."""
        values, known = inputs[:, 0].float(), inputs[:, 1].float()
        count = known.sum(dim=1, keepdim=True).clamp(min=1)
        mean = (values * known).sum(dim=1, keepdim=True) / count
        variance = ((values - mean).square() * known).sum(dim=1, keepdim=True) / count
        begun = known.cumsum(dim=1).clamp(max=1)
        history = (values - mean) * begun * (variance + _SMALLEST_VARIANCE).rsqrt()

        mix = _SHARED_GAIN * self.mix + _STEP_GAIN * self.mix_by_step
        point = history[:, -1:] + (self._patterns(history, begun) * mix).sum(dim=1)
        shrink = history.shape[1] ** -0.5
        outputs = (point + self.linear(history * shrink * _DENSE_GAIN))[..., None]
        if self.hidden:
            states = functional.gelu(
                self.hidden(history * shrink) + self.gaps((1 - known) * shrink)
            )
            states = self.dropout(states) * _DENSE_GAIN * states.shape[1] ** -0.5
            outputs = outputs + self.head(states).unflatten(1, (self.horizon, self.levels))
        if self.normal:
            outputs = outputs + self._offsets(history, begun)
        result: Tensor = outputs * variance.sqrt()[..., None] + mean[..., None]
        return result

    def _patterns(self, history: Tensor, begun: Tensor) -> Tensor:
        """The parts of the usual naive forecasts, as `[examples, patterns, horizon]`."""
        season, horizon, context = self.season, self.horizon, history.shape[1]
        cycles, held = (
            each[:, context % season :].unflatten(1, (-1, season)) for each in (history, begun)
        )
        levels = cycles.mean(dim=2, keepdim=True)
        shapes, seasons = cycles - levels, held.mean(dim=2).sum(dim=1, keepdim=True)
        profile = shapes.sum(dim=1) / seasons.clamp(min=1)
        slope = (levels[:, -1] - levels[:, 0]) / max(1, (cycles.shape[1] - 1) * season)
        recent = history[:, -max(season, _RECENT_STEPS) :].mean(dim=1, keepdim=True)
        last, times = history[:, -1:], -(-horizon // season)
        flat = [each.expand(-1, horizon) for each in (last, recent - last, profile[:, -1:])]
        seasonal = [each.repeat(1, times)[:, :horizon] for each in (profile, shapes[:, -1])]
        return torch.stack([*flat, *seasonal, slope * (self._ahead(history) + season / 2)], dim=1)

    def _offsets(self, history: Tensor, begun: Tensor) -> Tensor:
        """How far each quantile lies from the point. At first that is as in a random walk."""
        squares = ((history[:, 1:] - history[:, :-1]).square() * begun[:, :-1]).sum(dim=1)
        change = (squares / begun[:, :-1].sum(dim=1).clamp(min=1)).sqrt()[:, None, None]
        normal = torch.stack([history.new_full((), each) for each in self.normal])
        walk = self._ahead(history).sqrt()[:, None] * normal * (_SHARED_GAIN * self.walk).exp()
        flat, by_change = _STEP_GAIN * self.spread + _DENSE_GAIN * self.spread_by_step
        offsets: Tensor = flat + change * (by_change + walk)
        return offsets

    def _ahead(self, like: Tensor) -> Tensor:
        return torch.arange(1, self.horizon + 1, dtype=like.dtype, device=like.device)


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def build(spec: ForecasterSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if not isinstance(inputs := signature.inputs, SeriesInputs):
        raise refuse("model.type", "forecaster needs data=series, with a data.horizon.")
    return Forecaster(spec, inputs, signature.levels)


def advise(spec: ForecasterSpec, signature: Signature) -> Advice:
    """Evaluate often, as the best weights may come within a fraction of an epoch."""
    batch_size = next(size for examples, size in _BATCH_SIZES if signature.examples < examples)
    per_epoch = math.ceil(signature.examples / batch_size)
    between = min(max(per_epoch // 2, _FEWEST_STEPS_BETWEEN), _MOST_STEPS_BETWEEN)
    # Decay draws the model towards the last value, which is hard to beat on a short series.
    decay = float(f"{min(max(200 / signature.examples, 0.01), 1):.1g}")
    optimizer = {"lr": 1e-2, "weight_decay": decay}
    return Advice(
        {"batch_size": batch_size, "optimizer": optimizer, "ema": {"decay": 0.98}},
        patience=max(5, 150 // between),
        most_epochs=max(1, min(_LONGEST_RUN, 200 * between) // per_epoch),
        open_ended={"eval_every": between, "log_every": between, "sink": {"compile": False}},
    )
