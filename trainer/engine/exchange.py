"""Adds up a step's contributions over passes and ranks, with one collective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.distributed.shared_memory import SharedMemoryPair
from trainer.process.heartbeat import Heartbeat

# A float32 holds any remainder of it exactly, and no power of two is a multiple of it.
_PRIME = 2**23 - 15
# Each of a pair holds two more copies of the bucket.
_LARGEST_SHARED_BUCKET = 2**24


class RankStatus(NamedTuple):
    """What a rank tells the others along with its gradient."""

    wants_to_end: float
    """Not zero if it wants the sink to end. So all ranks end it at the same step."""
    fingerprint: float
    """Of the weights that the gradient was taken at."""
    probe: float
    """Finite if its contributions are."""


AfterPasses = Callable[[], int]
"""Is called between a rank's passes and the collective, and returns its `fingerprint`."""


def fingerprint(weights: Tensor, *checksums: Tensor) -> int:
    """A checksum of the weights and of other checksums, which differs whenever one bit does."""
    others = sum(map(int, checksums))
    if weights.is_cpu:  # torch's sum of integers is several times slower
        return (int(weights.numpy().view(np.int32).sum(dtype=np.int32)) + others) % _PRIME
    return (int(weights.view(torch.int32).sum(dtype=torch.int32)) + others) % _PRIME


class Exchange(ABC):
    """A way to add up gradients over passes and ranks."""

    bucket: Tensor
    """Where the step leaves a pass's contribution, and finds the total."""
    accumulates = False
    """Whether a pass adds to the bucket, and does not overwrite it."""

    @abstractmethod
    def total(
        self, contribute: Callable[[], object], group: Group, wants_to_end: bool, then: AfterPasses
    ) -> list[RankStatus]:
        """Run this rank's passes, leave the total in the bucket, and return each rank's status."""


class AllReduceExchange(Exchange):
    """Adds up a rank's own passes, and then the ranks with an all-reduce."""

    def __init__(self, size: int, passes: int, ranks: int, device: torch.device) -> None:
        self._passes = passes
        self._wire = torch.zeros(size + ranks * len(RankStatus._fields), device=device)
        self.bucket, self._statuses = self._wire[:size], self._wire[size:].view(ranks, -1)
        self._probe = self.bucket[-1]

    def total(
        self, contribute: Callable[[], object], group: Group, wants_to_end: bool, then: AfterPasses
    ) -> list[RankStatus]:
        if self.accumulates:
            self.bucket.zero_()
        contribute()
        for _ in range(self._passes - 1):
            earlier = None if self.accumulates else self.bucket.clone()
            contribute()
            if earlier is not None:
                self.bucket.add_(earlier)
        fingerprint = then()
        if group.size == 1:
            return [RankStatus(wants_to_end, fingerprint, 0)]
        return self._sum(group, wants_to_end, fingerprint)

    def _sum(self, group: Group, wants_to_end: bool, fingerprint: int) -> list[RankStatus]:
        self._statuses.zero_()
        self._statuses[group.rank] = torch.tensor(
            RankStatus(wants_to_end, fingerprint, float(self._probe))
        )
        group.sum(self._wire)
        return [RankStatus(*numbers) for numbers in self._statuses.tolist()]


class SharedMemoryExchange(AllReduceExchange):
    """Adds up two ranks on the CPUs of one host in shared memory, with an all-reduce's bits."""

    def __init__(self, size: int, passes: int, heartbeat: Heartbeat) -> None:
        super().__init__(size, passes, 2, torch.device("cpu"))
        self._heartbeat = heartbeat
        self._numbers, self._status_numbers = self._wire.numpy(), self._statuses.numpy()
        self._group: Group | None = None
        self._pair: SharedMemoryPair | None = None

    def _sum(self, group: Group, wants_to_end: bool, fingerprint: int) -> list[RankStatus]:
        if group is not self._group:
            size, self._pair = len(self._wire), None
            if size <= _LARGEST_SHARED_BUCKET:
                self._pair = SharedMemoryPair.form(group, self._heartbeat, size)
            self._group = group
        if self._pair is None:
            return super()._sum(group, wants_to_end, fingerprint)
        self._status_numbers[:] = 0
        self._status_numbers[group.rank] = RankStatus(wants_to_end, fingerprint, float(self._probe))
        self._pair.sum(self._numbers)
        return [RankStatus(*numbers) for numbers in self._status_numbers.tolist()]


class OrderedExchange(Exchange):
    """Gathers all micro-batches and adds them first to last, so the ranks' number is no matter."""

    def __init__(self, size: int, passes: int, micro_batches: int, device: torch.device) -> None:
        self._micro_batches = micro_batches
        self._size = size
        self.bucket = torch.zeros(size, device=device)
        self._own = torch.zeros(passes, size + len(RankStatus._fields), device=device)

    def total(
        self, contribute: Callable[[], object], group: Group, wants_to_end: bool, then: AfterPasses
    ) -> list[RankStatus]:
        size = self._size
        for row in self._own:
            contribute()
            row[:size] = self.bucket
        probe = float(self._own[:, size - 1].sum())
        self._own[0, size:] = torch.tensor(RankStatus(wants_to_end, then(), probe))
        everyone = group.gather(self._own)
        first, *rest = everyone.flatten(0, 1)[: self._micro_batches, :size]
        self.bucket.copy_(first)
        for contribution in rest:
            self.bucket.add_(contribution)
        return [RankStatus(*numbers) for numbers in everyone[:, 0, size:].tolist()]
