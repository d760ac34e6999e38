"""Verifies a rank's copy of the state, and brings all ranks to one state after a fault."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from trainer.distributed.collectives import broadcast_json, gather_json
from trainer.distributed.group import Group
from trainer.resilience.redundancy import TensorGroup, replicated
from trainer.resilience.shard_recovery import ShardRecovery, Totals
from trainer.resilience.snapshot_buffer import digest, tensor_sums
from trainer.resilience.snapshots import Snapshots, transfer, version_of
from trainer.state import Snapshot, TrainState

_NOTHING = -1

Load = Callable[[], Snapshot | None]
Places = Mapping[tuple[int, int], list[int]]
"""Maps (tensor group, state version) to the ranks that hold that version."""


class CorruptionError(Exception):
    """Replicas of one step differ, or a shard fails its checksum. All ranks raise it together."""

    def __init__(self, step: int, rank: int | None) -> None:
        super().__init__(step, rank)
        self.step = step
        self.rank = rank
        """The rank at fault, if a shard's checksum or a majority names just one."""


class Trust(Enum):
    """Whether a rank's live state may be used."""

    UNUSED = "unused"
    """The initial weights, in a worker that has not joined a group yet."""
    GOOD = "good"
    LOST = "lost"
    """This rank's memory is bad, but its gradients never left it."""
    TAINTED = "tainted"
    """Corrupt gradients have reached every rank since the last verified step."""


class Origin(Enum):
    """Where a group got its state from."""

    START = "start"
    CHECKPOINT = "checkpoint"
    REPLICA = "replica"
    SNAPSHOT = "snapshot"


class _Inventory(NamedTuple):
    """The live state and the snapshots that a rank has, by version and checksum."""

    live_version: int
    live_sums: list[tuple[int, int]]
    """The number and the checksum of each tensor group that it holds."""
    progress_sum: int
    """Apart from the tensors': a rank notes new conditions as it joins, and others may not have."""
    corrupted: bool
    kept: list[tuple[int, int]]
    """The tensor group and the version of each snapshot."""
    tainted: bool
    totals: Totals | None = None


class Replica:
    """One rank's live state and snapshots."""

    def __init__(
        self, state: TrainState, verifies: bool, shard_recovery: ShardRecovery | None = None
    ) -> None:
        self.state = state
        self.trust = Trust.UNUSED
        self.verifies = verifies
        self.shard_recovery = shard_recovery
        self._snapshots = Snapshots()

    def taint(self) -> None:
        """Distrust the live state after a corruption, even if this rank has not seen it."""
        if self.trust is not Trust.UNUSED:
            self.trust = Trust.TAINTED

    def verify(self, group: Group, thorough: bool = True) -> None:
        """Compare checksums and, if they agree, remember this state as the one to return to.

        Unless `thorough`, of a large embedding table only the rows that have changed are read.
        """
        if group.size == 1 or not self.verifies:
            return
        live, tensor_groups = self.state.snapshot(), self._tensor_groups(group)
        sums = {
            number: self._snapshots.checksum(number, tensor_group.of(live), thorough)
            for number, tensor_group in self._held(group).items()
        }
        answers = gather_json(group, [self._is_corrupted(thorough), list(sums.items())])
        self.raise_if_corrupt(
            [rank for rank, (corrupted, _) in enumerate(answers) if corrupted], live.step
        )
        self._compare({rank: theirs for rank, (_, theirs) in enumerate(answers)}, live.step)
        self._snapshots.take(group, tensor_groups, live, sums)

    def lend(self, group: Group) -> Snapshot | None:
        """Give the state just verified to a save, in memory that later steps leave alone."""
        live = self.state.snapshot()
        parts = self._snapshots.lend(self._held(group), version_of(live))
        return _joined(live, parts, live.progress) if parts else None

    def converge(self, group: Group, load: Load) -> Origin:
        """Bring all ranks to the newest state that can be trusted, wherever its parts are.

        `load` is called only if some part is in nobody's memory: by the leader, or under sharding
        by all.
        """
        inventories = self._gather_inventories(group)
        versions = [inventory.live_version for inventory in inventories]
        if self.shard_recovery and len(set(versions) - {_NOTHING}) > 1:
            ahead = broadcast_json(
                group, self.state.snapshot().progress, versions.index(max(versions))
            )
            if self.trust is Trust.GOOD and versions[group.rank] < max(versions):
                totals = dict(inventory.totals for inventory in inventories if inventory.totals)
                self.shard_recovery.catch_up(self.state, ahead, totals)
            inventories = self._gather_inventories(group)

        live = _places(
            [(n, inventory.live_version) for n, _ in inventory.live_sums]
            for inventory in inventories
        )
        kept = _places(inventory.kept for inventory in inventories)
        count = len(self._tensor_groups(group))
        # A snapshot that a death cut short is made whole by the live states that it was taken of.
        newest, newest_live = _newest([*live, *kept], count), _newest(live, count)
        is_live = newest is not None and newest == newest_live
        base = _newest(kept, count) if is_live else newest
        self._snapshots.keep_only(base)
        if base is not None:
            self._distribute_snapshot(group, base, kept, live)
        if newest is None:
            origin = self._start_over(group, load)
        elif is_live:
            self._follow_live(group, newest, live, inventories)
            origin = Origin.REPLICA
        else:
            self._go_back(group, newest)
            origin = Origin.SNAPSHOT
        if self.shard_recovery and self.shard_recovery.shard_checksum:
            self.shard_recovery.shard_checksum.renew()
        self.trust = Trust.GOOD
        if base is None:
            self.verify(group)
        return origin

    def vote(self, sums: Mapping[int, int], step: int) -> None:
        """Raise `CorruptionError` unless all the ranks' sums are equal."""
        winner, votes = Counter(sums.values()).most_common(1)[0]
        outvoted = [rank for rank, found in sums.items() if found != winner]
        self.raise_if_corrupt(outvoted if votes > 1 or not outvoted else list(sums), step)

    def raise_if_corrupt(self, ranks: Sequence[int], step: int) -> None:
        """Raise `CorruptionError` if `ranks`, the corrupt ones, is not empty."""
        if ranks:
            self.trust = Trust.TAINTED
            raise CorruptionError(step, ranks[0] if len(ranks) == 1 else None)

    def _tensor_groups(self, group: Group) -> list[TensorGroup]:
        return (
            self.shard_recovery.tensor_groups
            if self.shard_recovery
            else replicated(self.state.tensors, group.size)
        )

    def _held(self, group: Group) -> dict[int, TensorGroup]:
        return {
            n: tensor_group
            for n, tensor_group in enumerate(self._tensor_groups(group))
            if group.rank in tensor_group.holders
        }

    def _is_corrupted(self, thorough: bool = True) -> bool:
        recovery = self.shard_recovery
        if recovery is None or recovery.shard_checksum is None:
            return False
        return not (recovery.shard_checksum.intact() and recovery.tables_are_intact(thorough))

    def _compare(self, sums: Mapping[int, Iterable[Sequence[int]]], step: int) -> None:
        """Vote on each tensor group. `sums` has, by rank, pairs of group number and checksum."""
        by_tensor_group: dict[int, dict[int, int]] = defaultdict(dict)
        for rank, theirs in sums.items():
            for number, found in theirs:
                by_tensor_group[number][rank] = found
        # The most holders first, as they are the likeliest to name the rank.
        for by_rank in sorted(by_tensor_group.values(), key=len, reverse=True):
            self.vote(by_rank, step)

    def _gather_inventories(self, group: Group) -> list[_Inventory]:
        """Gather what all ranks have, and compare it, so that no corrupt rank repairs another."""
        inventories = [_Inventory(*fields) for fields in gather_json(group, self._inventory(group))]
        if any(inventory.tainted for inventory in inventories):
            self.trust = Trust.TAINTED
            return [
                inventory._replace(live_version=_NOTHING, live_sums=[]) for inventory in inventories
            ]
        for version in sorted(
            {inventory.live_version for inventory in inventories if self.verifies} - {_NOTHING}
        ):
            alike = {
                rank: inventory
                for rank, inventory in enumerate(inventories)
                if inventory.live_version == version
            }
            self.raise_if_corrupt(
                [rank for rank, inventory in alike.items() if inventory.corrupted], version // 2
            )
            self._compare(
                {rank: inventory.live_sums for rank, inventory in alike.items()}, version // 2
            )
        return inventories

    def _inventory(self, group: Group) -> _Inventory:
        kept = self._snapshots.inventory()
        if self.trust is not Trust.GOOD:
            return _Inventory(_NOTHING, [], 0, False, kept, self.trust is Trust.TAINTED)
        live = self.state.snapshot()
        sums = [
            (n, digest(tensor_sums(tensor_group.of(live))))
            for n, tensor_group in self._held(group).items()
        ]
        totals = self.shard_recovery.step_totals() if self.shard_recovery else None
        return _Inventory(
            version_of(live), sums, digest(live.progress), self._is_corrupted(), kept, False, totals
        )

    def _distribute_snapshot(self, group: Group, version: int, kept: Places, live: Places) -> None:
        """Give the snapshot of `version` to all ranks that should keep it."""
        buffers, own = self._snapshots.buffers, self.state.snapshot()
        for number, tensor_group in enumerate(self._tensor_groups(group)):
            key = number, version
            source = (kept.get(key) or live[key])[0]
            part = None
            if group.rank == source:
                part = buffers[key].snapshot() if key in buffers else tensor_group.of(own)
                self._snapshots.adopt(key, part)
            receivers = [
                rank
                for rank in tensor_group.snapshot_ranks
                if rank not in (source, *kept.get(key, ()))
            ]
            if buffer := transfer(group, tensor_group, source, receivers, part, own):
                buffers[key] = buffer

    def _follow_live(
        self, group: Group, version: int, live: Places, inventories: list[_Inventory]
    ) -> None:
        if (
            len({(inventory.live_version, inventory.progress_sum) for inventory in inventories})
            == 1
        ):
            return
        own, received = self.state.snapshot(), []
        progress = broadcast_json(group, own.progress, live[0, version][0])
        for number, tensor_group in enumerate(self._tensor_groups(group)):
            source = live[number, version][0]
            receivers = [rank for rank in tensor_group.holders if rank not in live[number, version]]
            part = tensor_group.of(own) if group.rank == source else None
            if buffer := transfer(group, tensor_group, source, receivers, part, own):
                received.append(buffer.snapshot())
        self.state.restore(_joined(own, received, progress))

    def _go_back(self, group: Group, version: int) -> None:
        parts = [self._snapshots.buffers[n, version].snapshot() for n in self._held(group)]
        progress = broadcast_json(group, parts[0].progress)
        self.state.restore(_joined(self.state.snapshot(), parts, progress))

    def _start_over(self, group: Group, load: Load) -> Origin:
        if self.shard_recovery:
            self.trust = Trust.LOST  # until the load has ended, the tensors are of no step
            if stored := load():
                self.state.restore(stored)
            else:
                self.shard_recovery.initialize(group)
        else:
            self._start_from_leader(group, load)
        return Origin.CHECKPOINT if self.state.progress.has_trained else Origin.START

    def _start_from_leader(self, group: Group, load: Load) -> None:
        if group.is_leader:
            if stored := load():
                self.state.restore(stored)
                self.trust = Trust.GOOD
            elif self.trust is not Trust.UNUSED:
                raise RuntimeError("no state is left, and this worker's weights are not the first")
        own, (tensor_group,) = self.state.snapshot(), self._tensor_groups(group)
        if buffer := transfer(group, tensor_group, 0, tensor_group.holders[1:], own, own):
            self.state.restore(buffer.snapshot())


def _places(by_rank: Iterable[Iterable[Sequence[int]]]) -> Places:
    places = defaultdict(list)
    for rank, keys in enumerate(by_rank):
        for number, version in keys:
            places[number, version].append(rank)
    return dict(places)


def _newest(keys: Iterable[tuple[int, int]], tensor_groups: int) -> int | None:
    """The highest version of which every tensor group is available."""
    counts = Counter(version for _, version in set(keys))
    return max(
        (version for version, count in counts.items() if count == tensor_groups), default=None
    )


def _joined(base: Snapshot, parts: Iterable[Snapshot], progress: Mapping[str, Any]) -> Snapshot:
    tensors = {name: tensor for part in (base, *parts) for name, tensor in part.tensors.items()}
    return Snapshot(progress["step"], tensors, progress)
