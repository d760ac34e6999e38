"""Gathers vectors whose lengths differ from rank to rank."""

import torch
from torch import Tensor

from trainer.distributed.group import Group


class RaggedGather:
    """Takes one collective if no vector is longer than the longest of the last call, else two."""

    def __init__(self) -> None:
        self._group: Group | None = None
        self._room = 0

    def __call__(self, group: Group, own: Tensor) -> list[Tensor]:
        """Return every rank's vector of integers, in rank order."""
        if group.size == 1:
            return [own]
        if group is not self._group:  # a new rank knows of no earlier call
            self._group, self._room = group, 0
        while True:
            room, sent = self._room, own[: self._room]
            padded = torch.cat([own.new_tensor([len(own)]), sent, own.new_zeros(room - len(sent))])
            everyone = group.gather(padded)
            lengths = everyone[:, 0].tolist()
            self._room = max(lengths)
            if self._room <= room:
                return [each[1 : 1 + n] for each, n in zip(everyone, lengths, strict=True)]
