"""Jobs in forks of this process, as many at once as its cores and GPUs hold."""

import os
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from trainer.console import streams
from trainer.process.children import ForkedProcess
from trainer.process.signals import Signals
from trainer.runtime.cores import allowed_cores

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

_TICK_SECONDS = 0.01


@dataclass(frozen=True)
class Capacity:
    """The cores and GPUs that a sweep may use on this host."""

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
    """Work for one fork, with the cores and GPUs that it takes."""

    work: Callable[[], int]
    """Runs in the fork, and returns its exit status."""
    cores: int = 1
    gpus: int = 0
    on_start: Callable[[], None] = lambda: None
    on_exit: Callable[[int], None] = lambda status: None
    """Takes the exit status, or minus the signal that ended the fork."""


class Pool:
    """Runs jobs in forks, within a capacity."""

    def __init__(self, capacity: Capacity, signals: Signals) -> None:
        self._capacity = capacity
        self._signals = signals
        self._running: dict[ForkedProcess, tuple[Job, list[str]]] = {}

    def run(self, jobs: Iterable[Job], on_tick: Callable[[], None] = lambda: None) -> None:
        """Start the jobs in order. A signal is passed on to those that run, and starts no more."""
        waiting, passed_on = deque(jobs), False
        try:
            while self._running or (waiting and not self._signals.received):
                on_tick()
                streams.send_waiting()
                if self._signals.forced:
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
                self._running.popitem()[0].wait()

    def _free_gpus(self) -> list[str]:
        taken = {gpu for _, gpus in self._running.values() for gpu in gpus}
        return [gpu for gpu in self._capacity.gpus if gpu not in taken]

    def _fits(self, job: Job) -> bool:
        """Whether the job can start now. One that is larger than the machine runs alone."""
        busy = sum(other.cores for other, _ in self._running.values())
        return not self._running or (
            len(self._running) != self._capacity.jobs
            and busy + job.cores <= self._capacity.cores
            and job.gpus <= len(self._free_gpus())
        )

    def _start(self, job: Job) -> None:
        job.on_start()
        gpus = self._free_gpus()[: job.gpus]
        self._running[ForkedProcess(lambda: _run_job(job, gpus), stoppable=True)] = job, gpus

    def _signal(self, number: int) -> None:
        for child in self._running:
            child.send_signal(number)

    def _reap(self) -> bool:
        for child in self._running:
            if (status := child.poll()) is not None:
                self._running.pop(child)[0].on_exit(status)
                return True
        return False


def _run_job(job: Job, gpus: list[str]) -> int:
    if gpus:
        os.environ[VISIBLE_GPUS] = ",".join(gpus)
    # SIGUSR2 is submitit's order to requeue, and the supervisor's to a hung worker.
    if signal.getsignal(signal.SIGUSR2) is not signal.SIG_IGN:
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)
    return job.work()
