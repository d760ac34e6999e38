"""Keeps every rank's frozen tensors right, although no snapshot or save holds a copy of them.

They are checked against their checksums when a group forms, 1, 2, 4, 8, ... steps later, at a
stop, and around the writing of the result. A periodic save or snapshot never scans them.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.checkpoint.format.tensors import untie
from trainer.checkpoint.writer import Emit
from trainer.distributed.collectives import as_bytes, gather_json
from trainer.distributed.group import Group
from trainer.engine.callback import Boundary, Callback
from trainer.errors import RunError
from trainer.layout.holders import Holders, tensor_groups
from trainer.layout.placement import Layout
from trainer.resilience.snapshot_buffer import digest
from trainer.state import MODEL, Progress

Loader = Callable[[Group], bool]
"""A collective that fills the leader's tensors, or under sharding every rank's, if it can."""


class _Status(NamedTuple):
    intact: bool
    digests: list[int]
    reasons: list[str]


class FrozenTensors:
    """The frozen tensors of one rank, with the checksums that they must keep."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        names: Collection[str],
        layout: Layout | None,
        emit: Emit,
    ) -> None:
        """`tensors` are this rank's and `names` the whole model's, both without a prefix."""
        self.tensors = tensors
        self.names = names
        self._emit = emit
        self._sharded: dict[Holders, list[str]] | None = None
        if layout:
            placements = {name: layout.placements[MODEL + name] for name in names}
            self._sharded = tensor_groups(Layout(layout.mesh, placements))
        self._sums: dict[str, int] | None = None
        """By name. None while the tensors are not known to be right."""
        self._digests: list[int] = []
        """Of every tensor group, so that any survivor can vouch for what a replacement loads."""
        self._checked_step = 0
        self._changed_before: set[str] = set()
        self._reasons: list[str] = []
        """Why the run is not exact. They are kept here too, as a rollback would forget them."""

    def are_intact(self) -> bool:
        """Whether the tensors have been filled, and still match their checksums."""
        return self._sums is not None and not self._changed()

    def _changed(self) -> list[str]:
        sums = self._sums or {}
        return [name for name, expected in sums.items() if _sum(self.tensors[name]) != expected]

    def restore(
        self, group: Group, progress: Progress, loaders: Sequence[Loader], halted: bool = False
    ) -> bool:
        """Check all ranks' tensors and fill any that are missing or wrong. True if there were any.

        It is a collective. They come from another rank, or else from the first loader that gives
        the right values. `halted` says that this rank took no step after its memory failed.
        """
        if changed := self._changed():
            self._sums = None
            self._report(changed, group.rank, progress.step, halted)
        own = _Status(self._sums is not None, self._digests, self._reasons)
        statuses = [_Status(*fields) for fields in gather_json(group, own)]
        self._digests = max((status.digests for status in statuses), key=len)
        reasons = {reason for status in statuses for reason in status.reasons}
        self._reasons = sorted(reasons) if progress.has_trained else []
        progress.inexact += [reason for reason in self._reasons if reason not in progress.inexact]
        intact = {rank for rank, status in enumerate(statuses) if status.intact}
        if len(intact) < group.size:
            self._refill(group, intact, loaders)
        self._checked_step = progress.step
        return len(intact) < group.size

    def _report(self, changed: list[str], rank: int, step: int, halted: bool) -> None:
        if not halted:
            if again := sorted(self._changed_before.intersection(changed)):
                raise RunError(
                    f"Frozen weights of rank {rank} have changed twice, by step {step:,}. "
                    + _causes(again[0])
                )
            self._changed_before.update(changed)
        text = f"The frozen {changed[0]} changed in the memory of rank {rank}, and is restored."
        self._emit("frozen_corrupted", rank=rank, step=step, tensors=changed, message=text)
        if step > self._checked_step and not halted:
            steps = f"between steps {self._checked_step:,} and {step:,}"
            self._reasons.append(reason := f"the frozen {changed[0]} changed in memory {steps}")
            self._emit("inexact", reason=reason, message=f"The run is not exact: {reason}.")

    def _refill(self, group: Group, intact: set[int], loaders: Sequence[Loader]) -> None:
        if all(intact.intersection(holders) for holders in self._tensor_groups(group)):
            self._broadcast(group, intact)
            if self._accept(group):
                return
        for load in loaders:
            self._sums = None
            if load(group):
                self._broadcast(group, range(group.size) if self._sharded else [0])
                if self._accept(group):
                    return
        raise RunError(
            "The frozen weights are lost: no worker has them, and neither a checkpoint nor the "
            "model's first weights give the values that the run trained with."
            + (f"\n{_causes(min(self._changed_before))}" if self._changed_before else "")
        )

    def _broadcast(self, group: Group, sources: Collection[int]) -> None:
        """Fill the other holders in place, a tensor at a time, from the first of `sources`."""
        for holders, tensors in self._held(group).items():
            if all(rank in sources for rank in holders):
                continue
            peers = group.subgroup(holders)
            source = next(at for at, rank in enumerate(holders) if rank in sources)
            for tensor in tensors.values():
                peers.broadcast(as_bytes(dense := tensor.contiguous()), source)
                if dense is not tensor:
                    tensor.copy_(dense)

    def _accept(self, group: Group) -> bool:
        """Take new checksums if all holders agree, with each other and with the earlier ones."""
        held, order = self._held(group), list(self._tensor_groups(group))
        sums = {name: _sum(t) for tensors in held.values() for name, t in tensors.items()}
        own = [(order.index(ranks), digest([sums[n] for n in held[ranks]])) for ranks in held]
        found = sorted(
            {(number, value) for pairs in gather_json(group, own) for number, value in pairs}
        )
        digests = [value for _, value in found]
        if len(digests) != len(order) or self._digests not in ([], digests):
            return False
        self._sums, self._digests = sums, digests
        return True

    def _tensor_groups(self, group: Group) -> Mapping[Holders, Collection[str]]:
        return self._sharded or {tuple(range(group.size)): self.names}

    def _held(self, group: Group) -> dict[Holders, dict[str, Tensor]]:
        """This rank's distinct tensors that have values, by the ranks that hold the same."""
        return {
            holders: untie({n: self.tensors[n] for n in names if self.tensors[n].numel()})[0]
            for holders, names in self._tensor_groups(group).items()
            if group.rank in holders
        }


@dataclass
class FrozenCheck(Callback):
    """Checks the frozen tensors at doubling intervals from `start`, and before the last save.

    The early checks find a model that changes a frozen parameter itself.
    """

    start: int
    restore: Callable[[], object]

    name = "frozen_check"

    def next_due(self, step: int) -> int | None:
        return self.start + (1 << (step - self.start).bit_length())

    def after_sink(self, boundary: Boundary) -> None:
        taken = boundary.step - self.start
        if taken.bit_count() == 1 or (taken and boundary.last):
            self.restore()


def _causes(name: str) -> str:
    return (
        f"If the model itself changes the frozen parameter {name}, make it a buffer, which every "
        "checkpoint saves. If not, the memory is faulty."
    )


def _sum(tensor: Tensor) -> int:
    """A checksum that any flipped bit changes. Summing single bytes would widen them in a copy."""
    data = as_bytes(tensor.contiguous())
    data = data.clone() if data.storage_offset() % 4 else data
    words, rest = data.split([len(data) // 4 * 4, len(data) % 4])
    return int(words.view(torch.int32).sum(dtype=torch.int32)) + int(rest.sum())
