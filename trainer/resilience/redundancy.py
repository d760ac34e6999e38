"""Decides which ranks hold each part of the state, and which keep a backup of it."""

from collections.abc import Iterable
from dataclasses import dataclass

from trainer.layout.holders import Holders, tensor_groups
from trainer.layout.placement import Layout
from trainer.state import Snapshot


@dataclass(frozen=True)
class TensorGroup:
    """Tensors that are equal on some ranks. Without sharding, one group has the whole state."""

    holders: Holders
    names: tuple[str, ...]
    backup: int | None = None
    """A further rank that keeps its snapshot, if one worker or one host has no replica of it."""

    @property
    def snapshot_ranks(self) -> Holders:
        return self.holders if self.backup is None else (*self.holders, self.backup)

    def of(self, snapshot: Snapshot) -> Snapshot:
        """Select this group's tensors from a snapshot."""
        tensors = {name: snapshot.tensors[name] for name in self.names}
        changes = {name: each for name, each in snapshot.changes.items() if name in tensors}
        return Snapshot(snapshot.step, tensors, snapshot.progress, changes)


def replicated(names: Iterable[str], ranks: int) -> list[TensorGroup]:
    """Make the one tensor group of a model that every rank holds whole."""
    return [TensorGroup(tuple(range(ranks)), tuple(names))]


def sliced(layout: Layout, per_host: int) -> list[TensorGroup]:
    """Make the tensor groups of a sharded model, and give a backup to each that needs one.

    They are sorted so that sending them to their backups takes a few rounds, not one for each rank.
    """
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
