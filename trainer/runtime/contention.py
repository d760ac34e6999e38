"""Keeps a process's threads from slowing each other when other processes want its cores.

OpenMP's threads spin while they wait for each other. That is fastest on an idle machine, but on a
busy one a thread spins its turn away on one that is not running. What is chosen here changes how
threads wait and where their shares of the work run, never the shares, and so no bit.
"""

import contextlib
import ctypes
import os
import platform
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from trainer.torch_internals import EXTENSION_FILE

_SAMPLE_SECONDS = 0.1
_MOST_DELAY = 0.5
"""Seconds that threads may wait for a core, for each second that the main one runs."""
_CALM_SAMPLES = 5
"""So many in a row end `busy`. Sleeping threads feel less of the load than spinning ones."""
_SHORTEST_SLICE_NANOSECONDS = 100_000
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
"""Python has no function for this system call, and glibc only since 2.41."""
_THREADS = Path("/proc/self/task")

busy = False
"""Whether other processes have lately kept this one's threads waiting."""

_watcher: threading.Thread | None = None


def watch() -> None:
    """Start a thread that keeps `busy` up to date. The process must not fork afterwards."""
    global _watcher
    if _watcher is None or not _watcher.is_alive():
        _watcher = threading.Thread(target=_watch, name="contention", daemon=True)
        _watcher.start()


def _watch() -> None:
    samples = _samples()
    for crowded in samples:
        if crowded:
            # Its end takes its idle threads with it.
            adapter = threading.Thread(target=_adapt_while_busy, args=[samples], daemon=True)
            adapter.start()
            adapter.join()


def _adapt_while_busy(samples: Iterator[bool]) -> None:
    """Make threads sleep while they wait, until the cores have been free for a while."""
    global busy
    _stop_spinning()
    _set_time_slice(_SHORTEST_SLICE_NANOSECONDS)
    busy, calm = True, 0
    while calm < _CALM_SAMPLES:
        calm = 0 if next(samples) else calm + 1
    _set_time_slice(0)
    busy = False


def _stop_spinning() -> None:
    """Keep OpenMP's threads from spinning, until the calling thread ends.

    libgomp reads its wait policy only as it loads, but it stops spinning while it has more threads
    than cores. So this thread starts a parallel region that does nothing.
    """
    openmp, nothing = ctypes.CDLL(EXTENSION_FILE), ctypes.CDLL(None).getpid
    spare_cores = max(0, openmp.omp_get_num_procs() - torch.get_num_threads())
    openmp.GOMP_parallel(nothing, None, spare_cores + 2, 0)


def _set_time_slice(nanoseconds: int) -> None:
    """Set the scheduler's time slice for all threads; 0 is the usual one.

    With short slices a thread gets the same share of a core, and waits less for each turn. Inside a
    matrix product MKL's threads yield to wait, which costs a whole slice each time. Linux before
    6.12 ignores it.
    """
    call = _SCHED_SETATTR[platform.machine()]
    for thread in (int(path.name) for path in _THREADS.iterdir()):
        with contextlib.suppress(OSError):  # it has ended
            policy, nice = os.sched_getscheduler(thread), os.getpriority(os.PRIO_PROCESS, thread)
            attributes = struct.pack("IIQiIQQQ", 48, policy, 0, nice, 0, nanoseconds, 0, 0)
            ctypes.CDLL(None).syscall(call, thread, attributes, 0)


def _samples() -> Iterator[bool]:
    """Yield, at intervals, whether the cores were crowded since the last sample."""
    before = _times()
    while True:
        time.sleep(_SAMPLE_SECONDS)
        now = _times()
        both = now.keys() & before.keys()
        ran = sum(now[thread][0] - before[thread][0] for thread in both & {os.getpid()})
        waited = sum(now[thread][1] - before[thread][1] for thread in both)
        if ran + waited > _SAMPLE_SECONDS / 2:  # or else it was idle or paused, which tells nothing
            yield waited > _MOST_DELAY * ran
            before = now
        else:
            before = now | {thread: before[thread] for thread in both}


def _times() -> dict[int, tuple[float, float]]:
    """Return, by thread, the seconds that it has run and that it has waited for a core."""
    found = {}
    for thread in _THREADS.iterdir():
        with contextlib.suppress(OSError):  # it has ended
            ran, waited, _ = (thread / "schedstat").read_bytes().split()
            found[int(thread.name)] = int(ran) / 1e9, int(waited) / 1e9
    return found
