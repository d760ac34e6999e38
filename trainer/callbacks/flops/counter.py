"""The side of `callbacks.flops` that runs in rank 0."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from trainer.callbacks.flops.peak import known_peak, measured_peak
from trainer.data.sources import Source
from trainer.engine.batch import to_device
from trainer.engine.callback import Callback
from trainer.engine.order import batch_of
from trainer.engine.timeline import Timeline
from trainer.layout.mesh import Mesh
from trainer.layout.placement import Layout
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.calling import map_tensors
from trainer.schema.callbacks.monitors import FlopsSpec
from trainer.schema.run import RunSpec
from trainer.state import MODEL
from trainer.tasks.base import Task
from trainer.wording import headline

TOPIC = "flops"

_SAMPLED_STEPS = 256

_counted: WeakKeyDictionary[nn.Module, tuple[list[float], list[float]]] = WeakKeyDictionary()
"""The counts of each model, so that a recovery does not count again."""


@dataclass(eq=False)
class FlopsCounter(Callback):
    """Reports, once, what a step costs each rank, and the device's peak rate."""

    name = "flops"

    spec: FlopsSpec
    run: RunSpec
    model: nn.Module
    layout: Layout | None
    task: Task
    source: Source
    timeline: Timeline
    ranks: int
    device: torch.device
    heartbeat: Heartbeat
    post: Callable[..., None]
    _done: bool = False

    def before_sink(self, step: int) -> None:
        if self._done:
            return
        self._done = True
        try:
            with self.heartbeat.slow_work("profiling"):
                model, hardware = map(self._by_rank, self._by_stage())
                peak, source = self._peak()
        except Exception as error:
            self.post(TOPIC, failure=headline(error))
        else:
            self.post(TOPIC, model=model, hardware=hardware, peak=peak, source=source)

    @property
    def _mesh(self) -> Mesh:
        return self.layout.mesh if self.layout else Mesh(replicas=self.ranks)

    def _by_rank(self, by_stage: list[float]) -> list[float]:
        mesh = self._mesh
        stages = (mesh.coordinates(rank).pipeline for rank in range(mesh.size))
        return [by_stage[stage] * mesh.pipeline / mesh.size for stage in stages]

    def _by_stage(self) -> tuple[list[float], list[float]]:
        if self.model not in _counted:
            model, recompute = self._count(False), self.run.recompute
            _counted[self.model] = model, self._count(recompute) if recompute else model
        return _counted[self.model]

    def _count(self, recompute: bool | Sequence[str]) -> list[float]:
        from trainer.callbacks.flops.counting import count

        batch_size = self.timeline.batch_size
        micro = min(self.run.known_micro_batch or batch_size, batch_size)
        source, stages = self.source, self._stages()
        example = source.take(np.zeros(1, np.int64))
        flops = [0.0] * self._mesh.pipeline
        for length, share in self._lengths().items():
            one = to_device(example, source.fields, length, "cpu")
            inputs = self.task.feed(map_tensors(lambda t: t.expand(micro, *t.shape[1:]), one))
            for stage, counted in count(self.model, inputs, recompute, stages).items():
                flops[stage] += share * counted * batch_size / micro
        return flops

    def _lengths(self) -> Mapping[int | None, float]:
        """Return the share of steps that are cut to each length, which matters for padded text."""
        if len(self.source.buckets) == 1:
            return {self.source.buckets[0]: 1.0}
        steps = range(1, min(self.timeline.last_step, _SAMPLED_STEPS) + 1)
        batches = (batch_of(self.run.seed, self.timeline, step) for step in steps)
        found = Counter(map(self.source.bucket_of, batches))
        return {length: times / len(steps) for length, times in found.items()}

    def _stages(self) -> dict[str, int]:
        placements = self.layout.placements if self.layout else {}
        return {
            name.removeprefix(MODEL).rpartition(".")[0]: placement.stages[0]
            for name, placement in placements.items()
            if name.startswith(MODEL) and placement.stages and len(placement.stages) == 1
        }

    def _peak(self) -> tuple[float, str]:
        wanted, precision = self.spec.peak, self.run.precision.type
        if not isinstance(wanted, str):
            return wanted, "given"
        listed = wanted == "auto" and self.device.type == "cuda"
        if listed and (peak := known_peak(torch.cuda.get_device_name(self.device), precision)):
            return peak, "known"
        return measured_peak(self.device, precision), "measured"
