"""The verified states that a rank keeps in memory: its own, and its backups of other ranks'."""

from collections.abc import Collection, Mapping, Sequence

from trainer.distributed.group import Group
from trainer.resilience.redundancy import TensorGroup
from trainer.resilience.snapshot_buffer import SnapshotBuffer, checksum, outline
from trainer.state import Snapshot


def version_of(snapshot: Snapshot) -> int:
    """Number a state, in order of step, and a settled one after an unsettled one."""
    return 2 * snapshot.step + int(snapshot.progress["settled"])


class Snapshots:
    """A rank's snapshot buffers."""

    def __init__(self) -> None:
        self.buffers: dict[tuple[int, int], SnapshotBuffer] = {}
        """By tensor group and state version."""
        self._lent = False
        self._patches: dict[tuple[int, int], SnapshotBuffer] = {}
        """Backups that have arrived as changes to the older one, which may still be needed."""

    def checksum(self, number: int, live: Snapshot, thorough: bool) -> int:
        """Of a live tensor group. Unless `thorough`, a table's unchanged rows are not read."""
        earlier = self._buffer_of(number) if live.changes and not thorough else None
        return earlier.checksum_of(live) if earlier else checksum(live)

    def inventory(self) -> list[tuple[int, int]]:
        """List the keys of the buffers, after dropping any that is damaged."""
        for key, patch in self._patches.items():
            if earlier := self._buffer_of(key[0]):
                self.buffers[key] = earlier.patched(patch)
        self._patches = {}
        self.buffers = {key: buffer for key, buffer in self.buffers.items() if buffer.intact}
        return list(self.buffers)

    def keep_only(self, version: int | None) -> None:
        self.buffers = {key: buffer for key, buffer in self.buffers.items() if key[1] == version}

    def take(
        self,
        group: Group,
        tensor_groups: Sequence[TensorGroup],
        live: Snapshot,
        sums: Mapping[int, int],
    ) -> None:
        """Snapshot `live` on all ranks, and send the backups. `sums` are of this rank's groups."""
        version = version_of(live)
        backed_up = {
            number: tensor_group
            for number, tensor_group in enumerate(tensor_groups)
            if tensor_group.backup is not None
        }
        for number, tensor_group in backed_up.items():
            if group.rank == tensor_group.backup:
                arrived = SnapshotBuffer.receive(group, tensor_group.holders[0])
                (self._patches if arrived.is_patch else self.buffers)[number, version] = arrived
            elif group.rank == tensor_group.holders[0]:
                part, earlier = tensor_group.of(live), self._buffer_of(number)
                sent = earlier.patch_to(part) if earlier else part
                SnapshotBuffer.send(sent, sums[number], group, tensor_group.snapshot_ranks[-1])
        if backed_up:
            # Until every backup rank has the new state, a death may still call for the old one.
            group.gather_ints([0])
        for key, patch in self._patches.items():
            if earlier := self._buffer_of(key[0]):
                earlier.apply(patch)
                self.buffers[key] = earlier
        self._patches = {}
        spare = {} if self._lent else {n: c for (n, _), c in self.buffers.items() if n in sums}
        self._lent = False
        self.keep_only(version)
        for number, its_checksum in sums.items():
            part = tensor_groups[number].of(live)
            self.buffers.pop((number, version), None)
            buffer = spare.get(number) or SnapshotBuffer(outline(part))
            buffer.fill(part, its_checksum)
            self.buffers[number, version] = buffer

    def _buffer_of(self, number: int) -> SnapshotBuffer | None:
        """A tensor group's buffer. Except in a recovery, it has only one."""
        return next((buffer for (n, _), buffer in self.buffers.items() if n == number), None)

    def adopt(self, key: tuple[int, int], part: Snapshot) -> None:
        """Keep a copy of a tensor group, unless there is one."""
        if key not in self.buffers:
            buffer = SnapshotBuffer(outline(part))
            buffer.fill(part, checksum(part))
            self.buffers[key] = buffer

    def lend(self, numbers: Collection[int], version: int) -> list[Snapshot] | None:
        """Give snapshot buffers to a save without copying. None if any is missing."""
        if any((number, version) not in self.buffers for number in numbers):
            return None
        self._lent = True
        return [self.buffers[number, version].snapshot() for number in numbers]


def transfer(
    group: Group,
    tensor_group: TensorGroup,
    source: int,
    receivers: Collection[int],
    own: Snapshot | None,
    like: Snapshot,
) -> SnapshotBuffer | None:
    """Send a tensor group from `source`, which has it in `own`, to `receivers`. All ranks call it.

    It arrives in a new buffer, so that a source which dies halfway costs nobody their state.
    """
    if receivers and len(tensor_group.holders) == group.size:
        buffer = SnapshotBuffer(outline(tensor_group.of(like)))
        if group.rank == source and own:
            buffer.fill(own, checksum(own))
        buffer.broadcast(group, source)
        return buffer if group.rank in receivers else None
    if group.rank == source and own:
        for rank in receivers:
            SnapshotBuffer.send(own, checksum(own), group, rank)
    return SnapshotBuffer.receive(group, source) if group.rank in receivers else None
