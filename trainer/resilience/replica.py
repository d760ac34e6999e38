"""One rank's copy of the state: whether it can be trusted, and how ranks come to agree on one."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from trainer.distributed.collectives import announce, poll
from trainer.distributed.group import Group
from trainer.resilience.redundancy import TensorGroup, replicated
from trainer.resilience.shard_recovery import ShardRecovery, Totals
from trainer.resilience.snapshot_buffer import checksum, digest, tensor_sums
from trainer.resilience.snapshots import Snapshots, hand_over, mark_of
from trainer.state import Snapshot, TrainState

_NOTHING = -1

Load = Callable[[], Snapshot | None]
Places = Mapping[tuple[int, int], list[int]]
"""By a lot's number and a mark, the ranks that have it so."""


class CorruptionError(Exception):
    """Replicas of one step differ, or a seal is broken. All ranks raise it together."""

    def __init__(self, step: int, rank: int | None) -> None:
        super().__init__(step, rank)
        self.step = step
        self.rank = rank
        """The rank at fault, if a seal or a majority names just one."""


class Trust(Enum):
    UNUSED = "unused"
    """The initial weights, in a worker that has not joined a group yet."""
    GOOD = "good"
    LOST = "lost"
    """This rank's memory is bad, but its gradients never left it."""
    TAINTED = "tainted"
    """Corrupt gradients have reached every rank since the last verified step."""


class Origin(Enum):
    START = "start"
    CHECKPOINT = "checkpoint"
    REPLICA = "replica"
    SNAPSHOT = "snapshot"


class _Offer(NamedTuple):
    """What a rank has."""

    live_mark: int
    live_sums: list[tuple[int, int]]
    """By the number of each lot that it holds."""
    progress_sum: int
    """Apart from the tensors': a rank notes new conditions as it joins, and others may not have."""
    corrupted: bool
    kept: list[tuple[int, int]]
    """The lot and the mark of each snapshot."""
    tainted: bool
    totals: Totals | None = None


class Replica:
    def __init__(
        self, state: TrainState, verifies: bool, slices: ShardRecovery | None = None
    ) -> None:
        self.state = state
        self.trust = Trust.UNUSED
        self.verifies = verifies
        self.slices = slices
        self._snapshots = Snapshots()

    def taint(self) -> None:
        """The ranks that saw a corruption may have died before this one did."""
        if self.trust is not Trust.UNUSED:
            self.trust = Trust.TAINTED

    def verify(self, group: Group) -> None:
        """Compare checksums and, if they agree, remember this state as the one to return to."""
        if group.size == 1 or not self.verifies:
            return
        live, tensor_groups = self.state.snapshot(), self._tensor_groups(group)
        sums = {
            number: checksum(tensor_group.of(live))
            for number, tensor_group in self._held(group).items()
        }
        answers = poll(group, [self._is_corrupted(), list(sums.items())])
        self.accuse([rank for rank, (corrupted, _) in enumerate(answers) if corrupted], live.step)
        self._compare({rank: theirs for rank, (_, theirs) in enumerate(answers)}, live.step)
        self._snapshots.take(group, tensor_groups, live, sums)

    def lend(self, group: Group) -> Snapshot | None:
        """The state that has just been verified, in memory that later steps leave alone."""
        live = self.state.snapshot()
        parts = self._snapshots.lend(self._held(group), mark_of(live))
        return _joined(live, parts, live.progress) if parts else None

    def converge(self, group: Group, load: Load) -> Origin:
        """Bring all ranks to the newest state that can be trusted, wherever its parts are.

        `load` is called only if some part is in nobody's memory: by the leader, or if the model is
        split, by all.
        """
        offers = self._hear_offers(group)
        marks = [offer.live_mark for offer in offers]
        if self.slices and len(set(marks) - {_NOTHING}) > 1:
            ahead = announce(group, self.state.snapshot().progress, marks.index(max(marks)))
            if self.trust is Trust.GOOD and marks[group.rank] < max(marks):
                totals = dict(offer.totals for offer in offers if offer.totals)
                self.slices.catch_up(self.state, ahead, totals)
            offers = self._hear_offers(group)

        live = _places([(n, offer.live_mark) for n, _ in offer.live_sums] for offer in offers)
        kept = _places(offer.kept for offer in offers)
        count = len(self._tensor_groups(group))
        # A snapshot that a death cut short is made whole by the live states that it was taken of.
        newest, newest_live = _newest([*live, *kept], count), _newest(live, count)
        is_live = newest is not None and newest == newest_live
        base = _newest(kept, count) if is_live else newest
        self._snapshots.keep_only(base)
        if base is not None:
            self._replenish(group, base, kept, live)
        if newest is None:
            origin = self._start_over(group, load)
        elif is_live:
            self._follow_live(group, newest, live, offers)
            origin = Origin.REPLICA
        else:
            self._go_back(group, newest)
            origin = Origin.SNAPSHOT
        if self.slices and self.slices.shard_checksum:
            self.slices.shard_checksum.renew()
        self.trust = Trust.GOOD
        if base is None:
            self.verify(group)
        return origin

    def vote(self, sums: Mapping[int, int], step: int) -> None:
        """Raise `CorruptionError` unless all the ranks' sums are equal."""
        winner, votes = Counter(sums.values()).most_common(1)[0]
        outvoted = [rank for rank, found in sums.items() if found != winner]
        self.accuse(outvoted if votes > 1 or not outvoted else list(sums), step)

    def accuse(self, ranks: Sequence[int], step: int) -> None:
        """Raise `CorruptionError` if there are any."""
        if ranks:
            self.trust = Trust.TAINTED
            raise CorruptionError(step, ranks[0] if len(ranks) == 1 else None)

    def _tensor_groups(self, group: Group) -> list[TensorGroup]:
        return (
            self.slices.tensor_groups if self.slices else replicated(self.state.tensors, group.size)
        )

    def _held(self, group: Group) -> dict[int, TensorGroup]:
        return {
            n: tensor_group
            for n, tensor_group in enumerate(self._tensor_groups(group))
            if group.rank in tensor_group.holders
        }

    def _is_corrupted(self) -> bool:
        return bool(
            self.slices and self.slices.shard_checksum and not self.slices.shard_checksum.intact()
        )

    def _compare(self, sums: Mapping[int, Iterable[Sequence[int]]], step: int) -> None:
        """`sums` has, by rank, the number and the sum of each of its lots."""
        by_tensor_group: dict[int, dict[int, int]] = defaultdict(dict)
        for rank, theirs in sums.items():
            for number, found in theirs:
                by_tensor_group[number][rank] = found
        # The most holders first, as they are the likeliest to name the rank.
        for ballot in sorted(by_tensor_group.values(), key=len, reverse=True):
            self.vote(ballot, step)

    def _hear_offers(self, group: Group) -> list[_Offer]:
        """A corrupt rank must not become the source of a repair."""
        offers = [_Offer(*fields) for fields in poll(group, self._offer(group))]
        if any(offer.tainted for offer in offers):
            self.trust = Trust.TAINTED
            return [offer._replace(live_mark=_NOTHING, live_sums=[]) for offer in offers]
        for mark in sorted({offer.live_mark for offer in offers if self.verifies} - {_NOTHING}):
            alike = {rank: offer for rank, offer in enumerate(offers) if offer.live_mark == mark}
            self.accuse([rank for rank, offer in alike.items() if offer.corrupted], mark // 2)
            self._compare({rank: offer.live_sums for rank, offer in alike.items()}, mark // 2)
        return offers

    def _offer(self, group: Group) -> _Offer:
        kept = self._snapshots.inventory()
        if self.trust is not Trust.GOOD:
            return _Offer(_NOTHING, [], 0, False, kept, self.trust is Trust.TAINTED)
        live = self.state.snapshot()
        sums = [
            (n, digest(tensor_sums(tensor_group.of(live))))
            for n, tensor_group in self._held(group).items()
        ]
        totals = self.slices.step_totals() if self.slices else None
        return _Offer(
            mark_of(live), sums, digest(live.progress), self._is_corrupted(), kept, False, totals
        )

    def _replenish(self, group: Group, mark: int, kept: Places, live: Places) -> None:
        """Give the snapshot of `mark` to all who should keep it."""
        buffers, own = self._snapshots.buffers, self.state.snapshot()
        for number, tensor_group in enumerate(self._tensor_groups(group)):
            key = number, mark
            source = (kept.get(key) or live[key])[0]
            part = None
            if group.rank == source:
                part = buffers[key].snapshot() if key in buffers else tensor_group.of(own)
                self._snapshots.adopt(key, part)
            needy = [
                rank for rank in tensor_group.keepers if rank not in (source, *kept.get(key, ()))
            ]
            if buffer := hand_over(group, tensor_group, source, needy, part, own):
                buffers[key] = buffer

    def _follow_live(self, group: Group, mark: int, live: Places, offers: list[_Offer]) -> None:
        if len({(offer.live_mark, offer.progress_sum) for offer in offers}) == 1:
            return
        own, received = self.state.snapshot(), []
        progress = announce(group, own.progress, live[0, mark][0])
        for number, tensor_group in enumerate(self._tensor_groups(group)):
            source = live[number, mark][0]
            needy = [rank for rank in tensor_group.holders if rank not in live[number, mark]]
            part = tensor_group.of(own) if group.rank == source else None
            if buffer := hand_over(group, tensor_group, source, needy, part, own):
                received.append(buffer.snapshot())
        self.state.restore(_joined(own, received, progress))

    def _go_back(self, group: Group, mark: int) -> None:
        parts = [self._snapshots.buffers[n, mark].snapshot() for n in self._held(group)]
        progress = announce(group, parts[0].progress)
        self.state.restore(_joined(self.state.snapshot(), parts, progress))

    def _start_over(self, group: Group, load: Load) -> Origin:
        if self.slices:
            self.trust = Trust.LOST  # until the load has ended, the tensors are of no step
            if stored := load():
                self.state.restore(stored)
            else:
                self.slices.initialize(group)
        else:
            self._start_from_leader(group, load)
        return Origin.CHECKPOINT if self.state.progress.step else Origin.START

    def _start_from_leader(self, group: Group, load: Load) -> None:
        if group.leads:
            if stored := load():
                self.state.restore(stored)
                self.trust = Trust.GOOD
            elif self.trust is not Trust.UNUSED:
                raise RuntimeError("no state is left, and this worker's weights are not the first")
        own, (tensor_group,) = self.state.snapshot(), self._tensor_groups(group)
        if buffer := hand_over(group, tensor_group, 0, tensor_group.holders[1:], own, own):
            self.state.restore(buffer.snapshot())


def _places(by_rank: Iterable[Iterable[Sequence[int]]]) -> Places:
    places = defaultdict(list)
    for rank, keys in enumerate(by_rank):
        for number, mark in keys:
            places[number, mark].append(rank)
    return dict(places)


def _newest(keys: Iterable[tuple[int, int]], tensor_groups: int) -> int | None:
    """The highest mark of which every lot is to be had."""
    counts = Counter(mark for _, mark in set(keys))
    return max((mark for mark, count in counts.items() if count == tensor_groups), default=None)


def _joined(base: Snapshot, parts: Iterable[Snapshot], progress: Mapping[str, Any]) -> Snapshot:
    tensors = {name: tensor for part in (base, *parts) for name, tensor in part.tensors.items()}
    return Snapshot(progress["step"], tensors, progress)
