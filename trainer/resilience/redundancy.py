"""Who holds each part of the state, and who keeps a copy of it for them."""

from collections.abc import Iterable
from dataclasses import dataclass

from trainer.layout.holders import Holders, tensor_groups
from trainer.layout.placement import Layout
from trainer.state import Snapshot


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that are equal on all of some ranks. Unless the model is split, one has them all."""

    holders: Holders
    names: tuple[str, ...]
    guardian: int | None = None
    """A further rank that keeps its snapshot, if one worker or one host has no replica of it."""

    @property
    def keepers(self) -> Holders:
        return self.holders if self.guardian is None else (*self.holders, self.guardian)

    def of(self, snapshot: Snapshot) -> Snapshot:
        tensors = {name: snapshot.tensors[name] for name in self.names}
        return Snapshot(snapshot.step, tensors, snapshot.progress)


def replicated(names: Iterable[str], ranks: int) -> list[TensorGroup]:
    return [TensorGroup(tuple(range(ranks)), tuple(names))]


def sliced(layout: Layout, per_host: int) -> list[TensorGroup]:
    """Sorted so that handing them to their guardians takes a few rounds, not one for each rank."""
    ranks = layout.mesh.size
    stride = per_host if per_host < ranks else 1
    found = []
    for holders, names in tensor_groups(layout).items():
        # A tensor of no values has one holder, whose death loses nothing.
        if filled := tuple(name for name in names if all(layout.placements[name].shape)):
            exposed = len({rank // stride for rank in holders}) == 1
            found.append(
                TensorGroup(holders, filled, (holders[0] + stride) % ranks if exposed else None)
            )
    return sorted(found, key=lambda tensor_group: tensor_group.holders[0] // stride % 2)
