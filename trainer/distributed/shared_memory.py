"""Sums between two workers on one host, through shared memory.

An addition of two terms has one result, so the bits are those of any other way to sum.
"""

import mmap
import os
import select
import weakref
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trainer.distributed.group import Group, GroupBrokenError
from trainer.process.heartbeat import Heartbeat

Floats = NDArray[np.float32]

_WAIT_SLICE_MILLISECONDS = 20


class SharedMemoryPair:
    """Sums float32 arrays between two workers.

    Each writes its term to memory that the other reads, and says so through a pipe. It takes turns
    at two slots: by the time that it comes back to one, the other has read it. Nothing has a name
    in the file system, so nothing outlives the workers.
    """

    def __init__(self, group: Group, heartbeat: Heartbeat) -> None:
        self._group = group
        self._heartbeat = heartbeat
        self._turn = 0
        self._descriptors: list[int] = []
        weakref.finalize(self, _close, self._descriptors)

    @classmethod
    def form(cls, group: Group, heartbeat: Heartbeat, size: int) -> Self | None:
        """Connect the two ranks, which must both call this. None on both if either fails."""
        pair = cls(group, heartbeat)
        try:
            offer = pair._offer(size)
        except (OSError, AttributeError):  # only Linux has the calls
            offer = [0, 0, 0]
        offers = group.gather_ints(offer)
        try:
            pair._accept(size, *offers[1 - group.rank])
            accepted = True
        except (OSError, ValueError):
            accepted = False
        return pair if group.gather_ints([int(accepted)]) == [[1], [1]] else None

    def sum(self, values: Floats) -> None:
        """Replace `values` by their sum over both ranks."""
        self._turn = 1 - self._turn
        self._own[self._turn] = values
        os.write(self._notify, b".")
        with self._heartbeat:
            self._await_other()
        with np.errstate(all="ignore"):
            values += self._others[self._turn]

    def _await_other(self) -> None:
        while not self._group.interrupted:
            if self._poll.poll(_WAIT_SLICE_MILLISECONDS):
                if os.read(self._notified, 1):
                    return
                raise GroupBrokenError("the other worker is gone")
        raise GroupBrokenError("interrupted")

    def _offer(self, size: int) -> list[int]:
        self._descriptors.append(memory := os.memfd_create("train-pair"))
        self._descriptors += os.pipe()
        read_end, self._notify = self._descriptors[-2:]
        os.posix_fallocate(memory, 0, _bytes(size))
        self._own = _slots(memory, size, mmap.ACCESS_WRITE)
        return [os.getpid(), memory, read_end]

    def _accept(self, size: int, process: int, *descriptors: int) -> None:
        for number in descriptors:
            path = f"/proc/{process}/fd/{number}"
            self._descriptors.append(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        memory, self._notified = self._descriptors[-2:]
        self._others = _slots(memory, size, mmap.ACCESS_READ)
        self._poll = select.poll()
        self._poll.register(self._notified, select.POLLIN)


def _bytes(size: int) -> int:
    return 2 * size * np.float32().itemsize


def _slots(descriptor: int, size: int, access: int) -> Floats:
    memory = mmap.mmap(descriptor, _bytes(size), access=access)
    return np.frombuffer(memory, np.float32).reshape(2, size)


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
