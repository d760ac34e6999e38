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

from trainer.engine.callback import Callback
from trainer.engine.step import Operands
from trainer.runtime.group import Group
from trainer.spec.fault_tolerance import FaultKind, InjectionSpec


class Injector(Callback):
    name = "injector"

    def __init__(self, entries: Sequence[InjectionSpec], claim: Callable[[int], bool]) -> None:
        """`claim` takes an entry's index, and is true for the first caller in the whole run."""
        self._entries = entries
        self._claim = claim
        self._file_size_limits: tuple[int, int] | None = None

    def aim(self, group: Group, operands: Operands) -> None:
        self._group = group
        self._operands = operands
        operands.loss_scale.fill_(1)

    def next_due(self, step: int) -> int | None:
        return min((e.step - 1 for e in self._entries if e.step - 1 > step), default=None)

    def before_sink(self, step: int) -> None:
        for index, entry in enumerate(self._entries):
            victim = 0 if entry.kind == "disk_full" else entry.rank  # only the leader writes
            if (entry.step, victim) == (step, self._group.rank) and self._claim(index):
                self._strike(entry.kind)

    def on_event(self, event: str) -> None:
        if event == "checkpoint_failed" and self._file_size_limits:
            _limit_file_size(self._file_size_limits)
            self._file_size_limits = None

    def _strike(self, kind: FaultKind) -> None:
        weights = self._operands.weights
        match kind:
            case "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang":
                threading.Event().wait()
            case "exception":
                raise RuntimeError("an injected exception")
            case "nonfinite":
                self._operands.loss_scale.fill_(math.nan)
            case "corrupt":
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
