"""The workers' side of `callbacks.summary`."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import torch
from torch import Tensor, nn

from trainer.callbacks import failures
from trainer.data.sources import Source
from trainer.distributed.group import Group
from trainer.engine.callback import Boundary, Callback
from trainer.engine.order import batch_of
from trainer.engine.timeline import Calendar, Timeline
from trainer.process.heartbeat import Heartbeat
from trainer.rundir.files import replacing
from trainer.runtime.names import matches
from trainer.schema.callbacks.recorders import SummarySpec
from trainer.schema.interval import EVERY_EPOCH, Interval
from trainer.signature import TARGET

TOPIC = "summary"

_BY_DEFAULT = 5
_BINS = 30
_MEASUREMENTS = 50
_TENSOR_DUMPS = 20
_FIRST = frozenset({1})
_DOUBLING = frozenset(2**n for n in range(32))


def chosen_parameters(model: nn.Module, patterns: Sequence[str] | None) -> list[str]:
    """Name the parameters that match `patterns`, or else the first few that train."""
    parameters = dict(model.named_parameters())
    if patterns is None:
        return [name for name, p in parameters.items() if p.requires_grad][:_BY_DEFAULT]
    return [name for name in parameters if any(matches(name, one) for one in patterns)]


def calendars(spec: SummarySpec, timeline: Timeline, open_ended: bool) -> tuple[Calendar, Calendar]:
    """Return when to measure, and when to record tensors."""

    def parts(count: int) -> Interval:
        return Interval(math.ceil(timeline.last_step / count), "steps")

    every = spec.every or (EVERY_EPOCH if open_ended else parts(_MEASUREMENTS))
    tensors_every = spec.tensors_every or (None if open_ended else parts(_TENSOR_DUMPS))
    epochs = frozenset[int]() if tensors_every else _DOUBLING
    return Calendar(timeline, every, steps=_FIRST), Calendar(
        timeline, tensors_every, epochs, _FIRST
    )


@dataclass
class Collector(Callback):
    """Measures weights and gradients for the supervisor, and exports tensors."""

    spec: SummarySpec
    measurements: Calendar
    dumps: Calendar
    names: Sequence[str]
    weight: Callable[[str], Tensor]
    """Returns a whole parameter, by name."""
    gradients: Callable[[int], Mapping[str, Tensor]] | None
    collective: bool
    """Whether every rank must call those two, as when the model is sharded."""
    source: Source
    seed: int
    group: Group
    heartbeat: Heartbeat
    post: Callable[..., None]
    exports: Path
    _begun: bool = False

    name = "summary"

    def next_due(self, step: int) -> int | None:
        """Return the next step to stop at: after one for its weights, before it for the rest."""
        wanted = [
            (self.measurements, bool(self.names), self.gradients is not None),
            (self.dumps, self.spec.export is not None, bool(self.spec.samples or self.spec.export)),
        ]
        dues = [
            due - lead
            for calendar, *sides in wanted
            for lead, needed in enumerate(sides)
            if needed and (due := calendar.next_due(step + lead))
        ]
        return min(dues, default=None)

    def before_sink(self, step: int) -> None:
        if not (self.group.is_leader or self.collective):
            return
        measures, dumps = self.measurements.is_due(step), self.dumps.is_due(step)
        exports = dumps and self.spec.export is not None
        if dumps and self.group.is_leader:
            rows = batch_of(self.seed, self.dumps.timeline, step)
            if self.spec.samples:
                self.post(TOPIC, step=step, rows=rows[: self.spec.samples].tolist())
            if exports:
                batch = {
                    "targets" if n == TARGET else n: a for n, a in self.source.take(rows).items()
                }
                self._export(step, "batch", batch)
        if self.gradients and (measures or exports):
            with self.heartbeat.slow_work("recording"):
                gradients = self.gradients(step)
                chosen = {name: gradients[name] for name in self.names if name in gradients}
                if measures and self.group.is_leader:
                    norms = _norms(gradients)
                    self.post(TOPIC, step=step, norms=norms, gradients=_histograms(chosen))
                if exports and self.group.is_leader:
                    self._export(step, "gradients", _arrays(chosen))

    def after_sink(self, boundary: Boundary) -> None:
        step = boundary.step
        if self.group.is_leader and not self._begun:
            self._begun = True
            for path in self.exports.glob("step-*"):
                if (number := path.name.removeprefix("step-")).isdecimal() and int(number) > step:
                    shutil.rmtree(path, ignore_errors=True)
        at_an_end = step == 0 or boundary.finished
        measures = at_an_end or self.measurements.is_due(step)
        exports = self.spec.export is not None and (at_an_end or self.dumps.is_due(step))
        if not self.names or not (measures or exports):
            return
        with self.heartbeat.slow_work("recording"):
            histograms: dict[str, Any] = {}
            for name in self.names:
                one = {name: self.weight(name)}
                if self.group.is_leader and measures:
                    histograms |= _histograms(one)
                if self.group.is_leader and exports:
                    self._export(step, "weights", _arrays(one))
            if histograms:
                self.post(TOPIC, step=step, weights=histograms)

    def _export(self, step: int, what: str, arrays: Mapping[str, Any]) -> None:
        directory = self.exports / f"step-{step}" / what
        try:
            self.exports.mkdir(exist_ok=True)
            directory.mkdir(parents=True, exist_ok=True)
            for name, array in arrays.items():
                with replacing(directory / f"{quote(name, safe='')}.npy") as file:
                    np.save(file, array, allow_pickle=False)
        except OSError as error:
            warn = failures.from_worker(self.post, self.name)
            warn(f"{self.exports} cannot be written to ({failures.reason_of(error)}).")


def _arrays(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    return {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}


def _norms(gradients: Mapping[str, Tensor]) -> dict[str, float]:
    norms = {name: float(gradient.double().norm()) for name, gradient in gradients.items()}
    return {"total": math.hypot(*norms.values())} | norms


def _histograms(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Any]]:
    """Compute the fields of a `HistogramProto` for each tensor, from its finite values."""
    found = {}
    for name, tensor in tensors.items():
        numbers = tensor.detach()[torch.isfinite(tensor)].cpu().double().numpy()
        if not numbers.size:
            continue
        low, high = float(numbers.min()), float(numbers.max())
        edges = np.linspace(low, high, _BINS + 1 if low < high else 2)
        counts = np.histogram(numbers, edges)[0]
        found[name] = {
            "min": low,
            "max": high,
            "num": numbers.size,
            "sum": float(numbers.sum()),
            "sum_squares": float(np.square(numbers).sum()),
            "bucket_limit": edges[1:].tolist(),
            "bucket": counts.tolist(),
        }
    return found
