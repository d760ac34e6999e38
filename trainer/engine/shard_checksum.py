"""Finds corruption in tensors that no other rank has a copy of."""

from collections.abc import Iterable

import torch
from torch import Tensor


class ShardCorruptedError(Exception):
    """The state of `ranks` changed between two updates. The step made no update on any rank."""

    def __init__(self, ranks: list[int]) -> None:
        super().__init__(ranks)
        self.ranks = ranks


class ShardChecksum:
    """Keeps a checksum of each of some tensors that only an update or a restore may change."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = list(tensors)
        self.renew()

    def renew(self) -> None:
        self._sums = [word_sum(tensor) for tensor in self._tensors]

    def intact(self) -> bool:
        return all(map(torch.equal, map(word_sum, self._tensors), self._sums))


def word_sum(tensor: Tensor) -> Tensor:
    """A checksum of a tensor, on its own device, which differs whenever a single bit does."""
    words = tensor.detach().reshape(-1)
    return words.view(torch.uint8 if tensor.element_size() % 4 else torch.int32).sum(
        dtype=torch.int32
    )
