"""Adding up a step's contributions over passes and ranks, with one collective."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.runtime.group import Group

# A float32 holds any remainder of it exactly, and no power of two is a multiple of it.
_PRIME = 2**23 - 15


class Note(NamedTuple):
    """What a rank tells the others along with its gradient."""

    wish: float
    """Not zero if it wants the sink to end. So all ranks end it at the same step."""
    fingerprint: float
    """Of the weights that the gradient was taken at."""
    probe: float
    """Finite if its contributions are."""


def fingerprint(weights: Tensor) -> int:
    """Differs whenever a single bit does."""
    return int(weights.view(torch.int32).sum(dtype=torch.int32)) % _PRIME


class Exchange(ABC):
    bucket: Tensor
    """Where the step leaves a pass's contribution, and finds the total."""

    @abstractmethod
    def total(
        self, contribute: Callable[[], object], group: Group, wish: bool, fingerprint: int
    ) -> list[Note]:
        """Run this rank's passes and leave the total in the bucket. Returns each rank's note."""


class AnyOrder(Exchange):
    """Each rank adds up its own passes, and an all-reduce adds up the ranks."""

    def __init__(self, size: int, passes: int, ranks: int, device: torch.device) -> None:
        self._passes = passes
        self._wire = torch.zeros(size + ranks * len(Note._fields), device=device)
        self.bucket, self._notes = self._wire[:size], self._wire[size:].view(ranks, -1)
        self._probe = self.bucket[-1]
        self._earlier = torch.zeros(size if passes > 1 else 0, device=device)

    def total(
        self, contribute: Callable[[], object], group: Group, wish: bool, fingerprint: int
    ) -> list[Note]:
        contribute()
        for _ in range(self._passes - 1):
            self._earlier.copy_(self.bucket)
            contribute()
            self.bucket.add_(self._earlier)
        if group.size == 1:
            return [Note(wish, fingerprint, 0)]
        self._notes.zero_()
        self._notes[group.rank] = torch.tensor(Note(wish, fingerprint, float(self._probe)))
        group.sum(self._wire)
        return [Note(*numbers) for numbers in self._notes.tolist()]


class FixedOrder(Exchange):
    """Every rank gathers every micro-batch's contribution and adds them up first to last."""

    def __init__(self, size: int, passes: int, micro_batches: int, device: torch.device) -> None:
        self._micro_batches = micro_batches
        self._size = size
        self.bucket = torch.zeros(size, device=device)
        self._own = torch.zeros(passes, size + len(Note._fields), device=device)

    def total(
        self, contribute: Callable[[], object], group: Group, wish: bool, fingerprint: int
    ) -> list[Note]:
        size = self._size
        for row in self._own:
            contribute()
            row[:size] = self.bucket
        probe = float(self._own[:, size - 1].sum())
        self._own[0, size:] = torch.tensor(Note(wish, fingerprint, probe))
        everyone = group.gather(self._own)
        first, *rest = everyone.flatten(0, 1)[: self._micro_batches, :size]
        self.bucket.copy_(first)
        for contribution in rest:
            self.bucket.add_(contribution)
        return [Note(*numbers) for numbers in everyone[:, 0, size:].tolist()]
