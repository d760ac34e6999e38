"""What each member of a bag trains on, and how the members' outputs are averaged by default."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.signature import FOLD

_REACH = 32
"""How far along a batch a stand-in is looked for."""


def stand_ins(folds: Tensor, member: int) -> Tensor:
    """For each example of a batch, the one that a member gets in its place. It can be traced.

    That is the example itself, or for one of the member's own fold the next that is not. A zero
    weight would not do: batch statistics, and losses that compare examples, would still see it.
    """
    size, kept = len(folds), folds != member
    places, steps = (torch.arange(count, device=folds.device) for count in (size, _REACH))
    ahead = kept[(places[:, None] + steps) % size]
    nearest = (places + torch.where(ahead, steps, _REACH).amin(dim=1)) % size
    return torch.where(kept[nearest], nearest, torch.where(kept, places, size - 1).amin())


def without_fold(batch: Mapping[str, Tensor], member: int) -> dict[str, Tensor]:
    """The batch that a member trains on, in which its own fold's examples have stand-ins."""
    rows = stand_ins(batch[FOLD], member)
    return {name: tensor.index_select(0, rows) for name, tensor in batch.items()}


def plain_mean(members: Tensor) -> Tensor:
    """Average along the first axis. Whole numbers and flags go by the most votes."""
    if members.is_floating_point() or members.is_complex():
        return members.mean(dim=0)
    votes = (members[:, None] == members).sum(dim=0)
    return members.gather(0, votes.argmax(dim=0, keepdim=True))[0]
