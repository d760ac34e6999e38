"""The collectives that training needs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class GroupBrokenError(Exception):
    """A peer is gone, or the supervisor has formed a newer group. The local state is intact."""


Wait = Callable[[], None]
"""Returns once a transfer or a collective has ended. Until then its tensors must be left alone."""


class Group:
    """The workers that train together. This base class is a group of one."""

    rank = 0
    size = 1
    interrupted = False

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which writes checkpoints and the result.

        Any worker may get it.
        """
        return self.rank == 0

    def sum(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over all ranks."""

    def gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, stacked in rank order."""
        if self.interrupted:
            raise GroupBrokenError("interrupted")
        return tensor[None]

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Replace `tensor` by that of rank `source`."""

    def start_gather(self, whole: Tensor, part: Tensor) -> Wait:
        """Start to fill a contiguous `whole` with every rank's `part`, in rank order."""
        whole.view(-1).copy_(part.reshape(-1))
        return lambda: None

    def start_scatter_sum(self, part: Tensor, whole: Tensor) -> Wait:
        """Start to fill `part` with this rank's piece of the sum of `whole`, which may change."""
        return self.start_gather(part, whole)

    def start_send(self, tensor: Tensor, rank: int) -> Wait:
        """Start to send a contiguous tensor. Between two ranks, tensors arrive in order."""
        raise ValueError(f"there is no rank {rank} to send to")

    def start_receive(self, tensor: Tensor, rank: int) -> Wait:
        raise ValueError(f"there is no rank {rank} to receive from")

    def send(self, tensor: Tensor, rank: int) -> None:
        """Send a tensor, and return once `rank` has called `receive`."""
        self.start_send(tensor, rank)()

    def receive(self, tensor: Tensor, rank: int) -> None:
        self.start_receive(tensor, rank)()

    def subgroup(self, ranks: Sequence[int]) -> "Group":
        """Return the group of these ranks, numbered from 0.

        It is interrupted and closed with this group. The first call is a collective of those ranks.
        """
        return self

    def gather_ints(self, numbers: list[int]) -> list[list[int]]:
        """Gather every rank's `numbers`, in rank order."""
        return self.gather(torch.tensor(numbers, dtype=torch.int64)).tolist()

    def interrupt(self) -> None:
        """Make the present and all later collectives raise `GroupBrokenError`. Thread-safe."""
        self.interrupted = True

    def close(self) -> None:
        """Free the connections."""
