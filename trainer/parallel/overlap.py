"""FSDP2's gathers and reductions, which run while a pass computes.

Each is waited for by the host, when its result is needed. So no stream of a GPU ever waits for a
collective that has not ended, and a dead peer blocks nothing that cannot be interrupted.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.distributed.group import Wait
from trainer.parallel.relay import Pending, Relay
from trainer.torch_internals import Work


class _Collective:
    """What FSDP2 takes in place of a collective of torch.distributed."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._ranks = relay.mesh.neighbours(relay.rank, "shard")

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)


class OverlappedGather(_Collective):
    """Starts to gather one unit's weights. FSDP2 waits for them just before it computes."""

    under_way = False

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> Work:
        wait = self._relay.start(
            lambda group: group.subgroup(self._ranks).start_gather(output_tensor, input_tensor),
            output_tensor,
        )
        self.under_way = True

        def finish() -> None:
            self.under_way = False
            wait()

        return Pending(finish)


class OverlappedReduction(_Collective):
    """Starts to sum a unit's gradient over the ranks, and finishes when the next unit's is known.

    FSDP2 takes a reduction as done at once. But if a parameter has no gradient yet, it only gives
    it a view of the result, and that goes to `add_later`.
    """

    def __init__(self, relay: Relay) -> None:
        super().__init__(relay)
        self._under_way: list[tuple[Tensor, Wait]] = []
        self._additions: list[tuple[Tensor, Tensor]] = []

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.finish()  # which frees the last unit's whole gradient
        return super().allocate(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        wait = self._relay.start(
            lambda group: group.subgroup(self._ranks).start_scatter_sum(
                output_tensor, input_tensor
            ),
            output_tensor,
        )
        self._under_way.append((output_tensor, wait))

    def add_later(self, total: Tensor, gradient: Tensor) -> None:
        """Add `gradient`, a view of the newest reduction's result, to `total` once it is there."""
        result, _ = self._under_way[-1]
        if gradient.untyped_storage().data_ptr() != result.untyped_storage().data_ptr():
            raise RuntimeError("This version of FSDP2 copies a gradient before it is reduced.")
        self._additions.append((total, gradient))

    def finish(self) -> None:
        for _, wait in self._under_way:
            wait()
        for total, gradient in self._additions:
            total.add_(gradient)
        self._under_way, self._additions = [], []
