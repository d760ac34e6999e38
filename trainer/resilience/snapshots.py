"""The verified states that one rank keeps in memory: its own lots, and those that it guards."""

from collections.abc import Collection, Mapping, Sequence

from trainer.distributed.group import Group
from trainer.resilience.redundancy import TensorGroup
from trainer.resilience.snapshot_buffer import SnapshotBuffer, checksum, outline
from trainer.state import Snapshot


def mark_of(snapshot: Snapshot) -> int:
    """Orders states: by step, and a settled one after an unsettled one."""
    return 2 * snapshot.step + int(snapshot.progress["settled"])


class Snapshots:
    def __init__(self) -> None:
        self.buffers: dict[tuple[int, int], SnapshotBuffer] = {}
        """By the lot's number and the mark."""
        self._lent = False

    def inventory(self) -> list[tuple[int, int]]:
        """Forgets any that has been damaged."""
        self.buffers = {key: buffer for key, buffer in self.buffers.items() if buffer.intact}
        return list(self.buffers)

    def keep_only(self, mark: int | None) -> None:
        self.buffers = {key: buffer for key, buffer in self.buffers.items() if key[1] == mark}

    def take(
        self,
        group: Group,
        tensor_groups: Sequence[TensorGroup],
        live: Snapshot,
        sums: Mapping[int, int],
    ) -> None:
        """A collective, once all ranks are at `live`. `sums` are of this one's lots."""
        mark = mark_of(live)
        guarded = {
            number: tensor_group
            for number, tensor_group in enumerate(tensor_groups)
            if tensor_group.guardian is not None
        }
        for number, tensor_group in guarded.items():
            if group.rank == tensor_group.guardian:
                self.buffers[number, mark] = SnapshotBuffer.receive(group, tensor_group.holders[0])
            elif group.rank == tensor_group.holders[0]:
                SnapshotBuffer.send(
                    tensor_group.of(live), sums[number], group, tensor_group.keepers[-1]
                )
        if guarded:
            # Until every guardian has the new state, a death may still call for the old one.
            group.share([0])
        spare = {} if self._lent else {n: c for (n, _), c in self.buffers.items() if n in sums}
        self._lent = False
        self.keep_only(mark)
        for number, its_checksum in sums.items():
            part = tensor_groups[number].of(live)
            self.buffers.pop((number, mark), None)
            buffer = spare.get(number) or SnapshotBuffer(outline(part))
            buffer.fill(part, its_checksum)
            self.buffers[number, mark] = buffer

    def adopt(self, key: tuple[int, int], part: Snapshot) -> None:
        """Keep a copy of a lot, unless there is one."""
        if key not in self.buffers:
            buffer = SnapshotBuffer(outline(part))
            buffer.fill(part, checksum(part))
            self.buffers[key] = buffer

    def lend(self, numbers: Collection[int], mark: int) -> list[Snapshot] | None:
        """Lots whose memory will never be written to again, if they are all here."""
        if any((number, mark) not in self.buffers for number in numbers):
            return None
        self._lent = True
        return [self.buffers[number, mark].snapshot() for number in numbers]


def hand_over(
    group: Group,
    tensor_group: TensorGroup,
    source: int,
    needy: Collection[int],
    own: Snapshot | None,
    like: Snapshot,
) -> SnapshotBuffer | None:
    """All ranks call it, and the `needy` get the lot as `source` has it in `own`.

    It arrives in a new buffer, so that a source which dies halfway costs nobody their state.
    """
    if needy and len(tensor_group.holders) == group.size:
        buffer = SnapshotBuffer(outline(tensor_group.of(like)))
        if group.rank == source and own:
            buffer.fill(own, checksum(own))
        buffer.broadcast(group, source)
        return buffer if group.rank in needy else None
    if group.rank == source and own:
        for rank in needy:
            SnapshotBuffer.send(own, checksum(own), group, rank)
    return SnapshotBuffer.receive(group, source) if group.rank in needy else None
