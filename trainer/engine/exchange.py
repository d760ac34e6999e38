"""Adding up a step's contributions over passes and ranks, with one collective."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from trainer.runtime.group import Group


class Exchange(ABC):
    """Each rank's wish to end the sink rides along, so that all end it at the same step."""

    bucket: Tensor
    """Where the step leaves a pass's contribution, and finds the total."""

    @abstractmethod
    def total(self, contribute: Callable[[], object], group: Group, wish: bool) -> bool:
        """Run this rank's passes and leave the total in the bucket. True if any rank wishes."""

    @abstractmethod
    def probes(self) -> Tensor:
        """Per rank, a number that is finite if its last contributions were."""


class AnyOrder(Exchange):
    """Each rank adds up its own passes, and an all-reduce adds up the ranks."""

    def __init__(self, size: int, passes: int, ranks: int, device: torch.device) -> None:
        self._passes = passes
        self._wire = torch.zeros(size + 1 + ranks, device=device)
        self.bucket, self._notes = self._wire[:size], self._wire[size:]
        self._earlier = torch.zeros(size if passes > 1 else 0, device=device)

    def total(self, contribute: Callable[[], object], group: Group, wish: bool) -> bool:
        contribute()
        for _ in range(self._passes - 1):
            self._earlier.copy_(self.bucket)
            contribute()
            self.bucket.add_(self._earlier)
        if group.size == 1:
            return wish
        self._notes.zero_()
        self._notes[1 + group.rank] = self.bucket[-1]
        if wish:
            self._notes[0] = 1
        group.sum(self._wire)
        return bool(self._notes[0])

    def probes(self) -> Tensor:
        return self._notes[1:]


class FixedOrder(Exchange):
    """Every rank gathers every micro-batch's contribution and adds them up first to last."""

    def __init__(self, size: int, passes: int, micro_batches: int, device: torch.device) -> None:
        self._micro_batches = micro_batches
        self.bucket = torch.zeros(size, device=device)
        self._own = torch.zeros(passes, size + 1, device=device)
        self._probes = torch.zeros(1)

    def total(self, contribute: Callable[[], object], group: Group, wish: bool) -> bool:
        for row in self._own:
            contribute()
            row[:-1] = self.bucket
        self._own[0, -1] = float(wish)
        everyone = group.gather(self._own)
        first, *rest = everyone.flatten(0, 1)[: self._micro_batches, :-1]
        self.bucket.copy_(first)
        for contribution in rest:
            self.bucket.add_(contribution)
        self._probes = everyone[:, :, -2].sum(1)
        return bool(everyone[:, 0, -1].any())

    def probes(self) -> Tensor:
        return self._probes
