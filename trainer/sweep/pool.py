"""Jobs in forks of this process, as many at once as its cores and GPUs hold."""

import ctypes
import os
import signal
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from trainer.console import streams
from trainer.errors import EXIT_FAILED
from trainer.process.signals import STOP_SIGNALS, Signals
from trainer.runtime.cores import allowed_cores

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

_PR_SET_PDEATHSIG = 1
_TICK_SECONDS = 0.01


@dataclass(frozen=True)
class Capacity:
    cores: int
    gpus: tuple[str, ...] = ()
    """As `CUDA_VISIBLE_DEVICES` names them."""
    jobs: int | None = None
    """The user's limit on jobs at once."""

    @classmethod
    def here(cls, gpu_count: int, jobs: int | None) -> "Capacity":
        visible = os.environ.get(VISIBLE_GPUS)
        names = visible.split(",") if visible else [str(index) for index in range(gpu_count)]
        return cls(allowed_cores(), tuple(name.strip() for name in names[:gpu_count]), jobs)


@dataclass(frozen=True)
class Job:
    work: Callable[[], int]
    """Runs in the fork, and returns its exit status."""
    cores: int = 1
    gpus: int = 0
    on_start: Callable[[], None] = lambda: None
    on_exit: Callable[[int], None] = lambda status: None
    """Takes the exit status, or minus the signal that ended the fork."""


class Pool:
    def __init__(self, capacity: Capacity, signals: Signals) -> None:
        self._capacity = capacity
        self._signals = signals
        self._running: dict[int, tuple[Job, list[str]]] = {}

    def run(self, jobs: Iterable[Job], on_tick: Callable[[], None] = lambda: None) -> None:
        """Start the jobs in order. A signal is passed on to those that run, and starts no more."""
        waiting, passed_on = deque(jobs), False
        try:
            while self._running or (waiting and not self._signals.received):
                on_tick()
                streams.send_waiting()
                if self._signals.insisted:
                    self._signal(signal.SIGKILL)
                elif self._signals.received and not passed_on:
                    self._signal(self._signals.received)
                    passed_on = True
                while waiting and not self._signals.received and self._fits(waiting[0]):
                    self._start(waiting.popleft())
                if not self._reap():
                    time.sleep(_TICK_SECONDS)
        finally:
            self._signal(signal.SIGTERM)
            while self._running:
                os.waitpid(self._running.popitem()[0], 0)

    def _free_gpus(self) -> list[str]:
        taken = {gpu for _, gpus in self._running.values() for gpu in gpus}
        return [gpu for gpu in self._capacity.gpus if gpu not in taken]

    def _fits(self, job: Job) -> bool:
        """A job that is larger than the machine runs alone."""
        busy = sum(other.cores for other, _ in self._running.values())
        return not self._running or (
            len(self._running) != self._capacity.jobs
            and busy + job.cores <= self._capacity.cores
            and job.gpus <= len(self._free_gpus())
        )

    def _start(self, job: Job) -> None:
        job.on_start()
        gpus, parent = self._free_gpus()[: job.gpus], os.getpid()
        # A signal must wait until the fork has handlers of its own.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            if (pid := os.fork()) == 0:
                _become(job, gpus, parent, mask)
            self._running[pid] = job, gpus
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _signal(self, number: int) -> None:
        for pid in self._running:
            os.kill(pid, number)

    def _reap(self) -> bool:
        for pid in self._running:
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                self._running.pop(pid)[0].on_exit(os.waitstatus_to_exitcode(status))
                return True
        return False


def _become(job: Job, gpus: list[str], parent: int, mask: Iterable[int]) -> NoReturn:
    status = EXIT_FAILED
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        if gpus:
            os.environ[VISIBLE_GPUS] = ",".join(gpus)
        # SIGUSR2 is submitit's order to requeue, and the supervisor's to a hung worker.
        for number in (*STOP_SIGNALS, signal.SIGUSR2):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if os.getppid() == parent:
            status = job.work()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)
