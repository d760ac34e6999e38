"""A worker's side of the profiler."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from trainer.distributed.group import Group
from trainer.engine.callback import Boundary, Callback
from trainer.process.heartbeat import Heartbeat
from trainer.schema.callbacks.monitors import ProfilerSpec

TOPIC = "profiler"
_PIECE_CHARACTERS = 2**20

_recording, _marking = contextlib.ExitStack(), contextlib.ExitStack()
"""The open profile and step mark are global, as a group that breaks leaves its profiler running."""


class Profiler(Callback):
    """Traces the chosen steps. Each is a sink of its own on every rank, so it can be marked."""

    name = "profiler"

    def __init__(
        self,
        spec: ProfilerSpec,
        group: Group,
        device: torch.device,
        heartbeat: Heartbeat,
        post: Callable[..., None],
    ) -> None:
        self._spec = spec
        self._steps = range(spec.start, spec.start + spec.steps)
        self._group = group
        self._device = device
        self._heartbeat = heartbeat
        self._post = post
        self._first: int | None = None
        self._profile: profile | None = None
        with self._carefully():
            _stop()

    def next_due(self, step: int) -> int | None:
        return max(step + 1, self._steps.start - 1) if step < self._steps[-1] else None

    def before_sink(self, step: int) -> None:
        if step not in self._steps:
            return
        if self._first is None:
            self._first = step
            if self._spec.ranks == "all" or self._group.rank in self._spec.ranks:
                with self._carefully():
                    self._profile = _recording.enter_context(self._new_profile())
            # Or the first step would show one rank waiting for another's profiler to start.
            self._group.gather_ints([0])
        if self._profile:
            _marking.enter_context(record_function(f"ProfilerStep#{step}"))

    def before_eval(self, step: int) -> None:
        _marking.close()

    def review(self, step: int, metrics: Mapping[str, Any]) -> None:
        _marking.close()

    def after_sink(self, boundary: Boundary) -> None:
        if self._first is None or (boundary.step < self._steps[-1] and not boundary.last):
            return
        if self._profile:
            with self._carefully():
                _stop()
                self._send(self._profile, self._first, boundary.step)
        self._first = self._profile = None
        # Rank 0 must not end the run before the others have sent theirs.
        self._group.gather_ints([0])

    def _new_profile(self) -> profile:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would print each start and stop
        on_gpu = [ProfilerActivity.CUDA] if self._device.type == "cuda" else []
        return profile(
            activities=[ProfilerActivity.CPU, *on_gpu],
            record_shapes=self._spec.shapes,
            profile_memory=self._spec.memory,
            with_stack=self._spec.stacks,
        )

    def _send(self, finished: profile, first: int, last: int) -> None:
        """Send the trace to the supervisor in pieces: this host may not see the run directory."""
        name = f"rank-{self._group.rank}-steps-{first}-{last}.json"
        with tempfile.TemporaryDirectory(prefix="train-") as scratch:
            path = Path(scratch, name)
            finished.export_chrome_trace(str(path))
            with path.open(encoding="utf-8", errors="replace") as file:
                while piece := file.read(_PIECE_CHARACTERS):
                    self._post(TOPIC, piece=piece)
        self._post(TOPIC, name=name, first=first, last=last)

    @contextlib.contextmanager
    def _carefully(self) -> Iterator[None]:
        try:
            with self._heartbeat.slow_work("profiling"), warnings.catch_warnings(action="ignore"):
                yield
        except (OSError, RuntimeError) as error:
            self._post(TOPIC, failure=f"Rank {self._group.rank} has no trace ({error})")


def _stop() -> None:
    _marking.close()
    _recording.close()
