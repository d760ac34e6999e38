"""One rank's copy of the state: whether it can be trusted, and how ranks come to agree on one."""

from collections import Counter
from collections.abc import Callable, Sequence
from enum import Enum
from typing import NamedTuple

from trainer.resilience.capsule import Capsule, checksum, digest, tensor_sums
from trainer.runtime.group import Group
from trainer.state import Snapshot, TrainState

_NOTHING = -1


class CorruptionError(Exception):
    """Replicas of one step differ. All ranks raise it together."""

    def __init__(self, step: int, rank: int | None) -> None:
        super().__init__(step, rank)
        self.step = step
        self.rank = rank
        """The rank that the others outvoted, if there is just one and they have a majority."""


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
    """What a rank has. A mark orders states: by step, and a settled one after an unsettled one."""

    live_mark: int
    live_sum: int
    progress_sum: int
    """Apart from the tensors': a rank notes new conditions as it joins, and others may not have."""
    verified_mark: int
    tainted: int


class Replica:
    def __init__(self, state: TrainState, verifies: bool) -> None:
        self.state = state
        self.trust = Trust.UNUSED
        self._verifies = verifies
        self._verified: Capsule | None = None
        self._verified_sum = 0

    def taint(self) -> None:
        """The ranks that saw a corruption may have died before this one did."""
        if self.trust is not Trust.UNUSED:
            self.trust = Trust.TAINTED

    def verify(self, group: Group) -> None:
        """Compare checksums and, if they agree, remember this state as the one to return to."""
        if group.size == 1 or not self._verifies:
            return
        snapshot = self.state.snapshot()
        own = checksum(snapshot)
        self.vote(dict(enumerate(found for (found,) in group.share([own]))), snapshot.step)
        self._verified = self._verified or Capsule(self.state.tensors)
        self._verified.fill(snapshot)
        self._verified_sum = own

    def converge(self, group: Group, load: Callable[[], Snapshot | None]) -> Origin:
        """Bring all ranks to the newest state that can be trusted, wherever that is.

        Only the leader calls `load`, and only if no rank has a state in memory.
        """
        offers = [_Offer(*numbers) for numbers in group.share(list(self._offer()))]
        if any(offer.tainted for offer in offers):
            self.trust = Trust.TAINTED
            offers = [offer._replace(live_mark=_NOTHING) for offer in offers]
        self._compare_live(offers)
        verified = [offer.verified_mark for offer in offers]
        live = [offer.live_mark for offer in offers]
        if max(verified) != _NOTHING and min(verified) != max(verified):
            kept = self._verified.snapshot() if self._verified else None
            self._verified = self._send(group, verified.index(max(verified)), kept)
            self._verified_sum = checksum(self._verified.snapshot())

        if max(live) != _NOTHING:
            if len({(offer.live_mark, offer.progress_sum) for offer in offers}) > 1:
                received = self._send(group, live.index(max(live)), self.state.snapshot())
                self.state.restore(received.snapshot())
            origin = Origin.REPLICA
        elif max(verified) != _NOTHING and self._verified:
            self.state.restore(self._verified.snapshot())
            origin = Origin.SNAPSHOT
        else:
            origin = self._start_over(group, load)
        self.trust = Trust.GOOD
        if self._verified is None:
            self.verify(group)
        return origin

    def _offer(self) -> _Offer:
        if self._verified and checksum(self._verified.snapshot()) != self._verified_sum:
            self._verified = None
        verified_mark = _mark(self._verified.snapshot()) if self._verified else _NOTHING
        if self.trust is not Trust.GOOD:
            return _Offer(_NOTHING, 0, 0, verified_mark, int(self.trust is Trust.TAINTED))
        live = self.state.snapshot()
        sums = digest(tensor_sums(live)), digest(live.progress)
        return _Offer(_mark(live), *sums, verified_mark, 0)

    def _compare_live(self, offers: Sequence[_Offer]) -> None:
        """A corrupt rank must not become the source of a repair."""
        marks = {offer.live_mark for offer in offers if self._verifies} - {_NOTHING}
        for mark in sorted(marks):
            sums = {rank: o.live_sum for rank, o in enumerate(offers) if o.live_mark == mark}
            self.vote(sums, mark // 2)

    def vote(self, sums: dict[int, int], step: int) -> None:
        """Raise `CorruptionError` unless all the ranks' sums are equal."""
        winner, votes = Counter(sums.values()).most_common(1)[0]
        outvoted = [rank for rank, found in sums.items() if found != winner]
        if outvoted:
            self.trust = Trust.TAINTED
            raise CorruptionError(step, outvoted[0] if len(outvoted) == 1 < votes else None)

    def _send(self, group: Group, source: int, own: Snapshot | None) -> Capsule:
        # Into a new buffer, so that a source which dies halfway costs nobody their state.
        capsule = Capsule(self.state.tensors)
        if group.rank == source and own:
            capsule.fill(own)
        capsule.broadcast(group, source)
        return capsule

    def _start_over(self, group: Group, load: Callable[[], Snapshot | None]) -> Origin:
        if group.leads:
            if stored := load():
                self.state.restore(stored)
                self.trust = Trust.GOOD
            elif self.trust is not Trust.UNUSED:
                raise RuntimeError("no state is left, and this worker's weights are not the first")
        if group.size > 1:
            self.state.restore(self._send(group, 0, self.state.snapshot()).snapshot())
        return Origin.CHECKPOINT if self.state.progress.step else Origin.START


def _mark(snapshot: Snapshot) -> int:
    return 2 * snapshot.step + int(snapshot.progress["settled"])
