"""`fault_tolerance.inject`: real faults, caused on purpose. Recovery is never told of them."""

import contextlib
import math
import os
import resource
import signal
import threading
from collections.abc import Callable, Sequence

import psutil
import torch

from trainer.distributed.group import Group
from trainer.engine.callback import Boundary, Callback
from trainer.engine.step import Operands
from trainer.schema.fault_tolerance import FaultKind, InjectionSpec


class Injector(Callback):
    """Causes each configured fault once, just before its step."""

    name = "injector"

    def __init__(self, entries: Sequence[InjectionSpec], claim: Callable[[int], bool]) -> None:
        """`claim` takes an entry's index, and is true for the first caller in the whole run."""
        self._entries = entries
        self._claim = claim
        self._file_size_limits: tuple[int, int] | None = None
        self._poisoned_step: int | None = None
        """Stays until that step is judged, as another fault may end it first."""
        self._judged_step = 0

    def prepare(self, group: Group, operands: Operands) -> None:
        self._group = group
        self._operands = operands
        operands.injected_factor.fill_(1)
        if any(entry.kind == "nonfinite" for entry in self._entries):
            # One rank's verdict can end the group before the poisoned rank has reached its own.
            self.note_verdict(max(step for (step,) in group.gather_ints([self._judged_step])))

    def next_due(self, step: int) -> int | None:
        return min((e.step - 1 for e in self._entries if e.step - 1 > step), default=None)

    def before_sink(self, step: int) -> None:
        if self._poisoned_step == step:
            self._strike("nonfinite", step)
        # Those last, so that none dies unseen with this worker.
        for index, entry in sorted(
            enumerate(self._entries), key=lambda e: e[1].kind == "nonfinite"
        ):
            victim = 0 if entry.kind == "disk_full" else entry.rank  # it writes every save
            if (entry.step, victim) == (step, self._group.rank) and self._claim(index):
                self._strike(entry.kind, step)

    def after_sink(self, boundary: Boundary) -> None:
        self.note_verdict(boundary.step)

    def note_verdict(self, step: int) -> None:
        """Stop spoiling the gradient of a step, once that step has been judged."""
        self._judged_step = step
        if self._poisoned_step is not None and step >= self._poisoned_step:
            self._poisoned_step = None

    def on_event(self, event: str) -> None:
        """End a full disk once a save has failed on it."""
        if event == "checkpoint_failed" and self._file_size_limits:
            _limit_file_size(self._file_size_limits)
            self._file_size_limits = None

    def _strike(self, kind: FaultKind, step: int) -> None:
        weights = self._operands.weights
        match kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                threading.Event().wait()
            case "exception":
                raise RuntimeError("an injected exception")
            case "nonfinite":
                self._poisoned_step = step
                self._operands.injected_factor.fill_(math.nan)
            case "corrupt" if len(weights):
                weights.view(torch.int32)[weights.abs().argmax()] ^= 1 << 20
            case "memory":
                weights[: len(weights) // 2 + 1] = 0
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            case "disk_full" if self._file_size_limits is None:
                self._file_size_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
                _limit_file_size((0, self._file_size_limits[1]))


def _limit_file_size(limits: tuple[int, int]) -> None:
    worker = psutil.Process()
    for process in [worker, *worker.children()]:
        with contextlib.suppress(psutil.Error):
            process.rlimit(resource.RLIMIT_FSIZE, limits)
