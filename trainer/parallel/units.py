"""A stage under FSDP2. A unit is a module whose weights are gathered and reduced together."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, cast

from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard

from trainer.parallel.overlap import OverlappedGather, OverlappedReduction
from trainer.parallel.relay import Relay


class Units:
    """Wraps modules in FSDP2, and says when their weights are whole. There may be none."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        ignored: set[nn.Parameter],
        relay: Relay,
        shard_weights: bool,
    ) -> None:
        """`modules` are in the order of their calls, so the first holds all others."""
        # A module whose output is changed in place is no unit: see `Partition.units`.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view tensor")
        self.reduction = OverlappedReduction(relay)
        self._units = cast(Sequence[FSDPModule], modules)
        self._gathers = {unit: OverlappedGather(relay) for unit in self._units}
        for module in reversed(modules):
            # The backward pass begins with the first and the last, and would gather them again.
            reshards = shard_weights and module not in (modules[0], modules[-1])
            unit = fully_shard(
                module,
                mesh=relay.devices("shard"),
                reshard_after_forward=reshards,
                ignored_params=ignored,
            )
            # Gradients are sums, divided by the count of the whole batch in the update.
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_custom_all_gather(cast(Any, self._gathers[unit]))
            unit.set_custom_reduce_scatter(cast(Any, self.reduction))

    @contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Gather each unit while the one before it computes. A recomputed pass must not."""
        self.reduction.finish()
        for unit, following in pairwise(self._units):
            unit.set_modules_to_forward_prefetch([following])
        try:
            yield
        finally:
            for unit in self._units:
                unit.set_modules_to_forward_prefetch([])

    def hold_gradients(self, hold: bool) -> None:
        """Turn resharding and reduction off or on. While off, gradients add up whole."""
        for root in self._units[:1]:
            root.set_requires_gradient_sync(not hold)
            root.set_reshard_after_backward(not hold)

    def finish(self) -> None:
        """End all collectives, and free all whole weights, which later passes must not use."""
        self.reduction.finish()
        for unit, gather in self._gathers.items():
            if gather.under_way:  # the model skipped it
                unit.unshard()
            unit.reshard()
