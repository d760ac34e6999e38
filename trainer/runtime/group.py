"""The collectives that training needs. This base class is a worker on its own."""

import torch
from torch import Tensor


class GroupBrokenError(Exception):
    """A peer is gone, or the supervisor has formed a newer group. The local state is intact."""


class Group:
    rank = 0
    size = 1
    interrupted = False

    @property
    def leads(self) -> bool:
        """The leader writes checkpoints and the result. Any worker may be given that rank."""
        return self.rank == 0

    def sum(self, tensor: Tensor) -> None:
        """Replace `tensor` by its sum over all ranks."""

    def gather(self, tensor: Tensor) -> Tensor:
        """Every rank's `tensor`, stacked in rank order."""
        if self.interrupted:
            raise GroupBrokenError("interrupted")
        return tensor[None]

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """Replace `tensor` by that of rank `source`."""

    def share(self, numbers: list[int]) -> list[list[int]]:
        """Every rank's `numbers`, in rank order."""
        return self.gather(torch.tensor(numbers, dtype=torch.int64)).tolist()

    def interrupt(self) -> None:
        """From any thread: make the present and all later collectives raise `GroupBrokenError`."""
        self.interrupted = True

    def close(self) -> None:
        """Free the connections."""
