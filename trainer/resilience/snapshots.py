"""The verified states that one rank keeps in memory: its own lots, and those that it guards."""

from collections.abc import Collection, Mapping, Sequence

from trainer.resilience.capsule import Capsule, checksum, outline
from trainer.resilience.custody import Lot
from trainer.runtime.group import Group
from trainer.state import Snapshot


def mark_of(snapshot: Snapshot) -> int:
    """Orders states: by step, and a settled one after an unsettled one."""
    return 2 * snapshot.step + int(snapshot.progress["settled"])


class Snapshots:
    def __init__(self) -> None:
        self.capsules: dict[tuple[int, int], Capsule] = {}
        """By the lot's number and the mark."""
        self._lent = False

    def inventory(self) -> list[tuple[int, int]]:
        """Forgets any that has been damaged."""
        self.capsules = {key: capsule for key, capsule in self.capsules.items() if capsule.intact}
        return list(self.capsules)

    def keep_only(self, mark: int | None) -> None:
        self.capsules = {key: capsule for key, capsule in self.capsules.items() if key[1] == mark}

    def take(
        self, group: Group, lots: Sequence[Lot], live: Snapshot, sums: Mapping[int, int]
    ) -> None:
        """A collective, once all ranks are at `live`. `sums` are of this one's lots."""
        mark = mark_of(live)
        guarded = {number: lot for number, lot in enumerate(lots) if lot.guardian is not None}
        for number, lot in guarded.items():
            if group.rank == lot.guardian:
                self.capsules[number, mark] = Capsule.receive(group, lot.holders[0])
            elif group.rank == lot.holders[0]:
                Capsule.send(lot.of(live), sums[number], group, lot.keepers[-1])
        if guarded:
            # Until every guardian has the new state, a death may still call for the old one.
            group.share([0])
        spare = {} if self._lent else {n: c for (n, _), c in self.capsules.items() if n in sums}
        self._lent = False
        self.keep_only(mark)
        for number, its_checksum in sums.items():
            part = lots[number].of(live)
            self.capsules.pop((number, mark), None)
            capsule = spare.get(number) or Capsule(outline(part))
            capsule.fill(part, its_checksum)
            self.capsules[number, mark] = capsule

    def adopt(self, key: tuple[int, int], part: Snapshot) -> None:
        """Keep a copy of a lot, unless there is one."""
        if key not in self.capsules:
            capsule = Capsule(outline(part))
            capsule.fill(part, checksum(part))
            self.capsules[key] = capsule

    def lend(self, numbers: Collection[int], mark: int) -> list[Snapshot] | None:
        """Lots whose memory will never be written to again, if they are all here."""
        if any((number, mark) not in self.capsules for number in numbers):
            return None
        self._lent = True
        return [self.capsules[number, mark].snapshot() for number in numbers]


def hand_over(
    group: Group,
    lot: Lot,
    source: int,
    needy: Collection[int],
    own: Snapshot | None,
    like: Snapshot,
) -> Capsule | None:
    """All ranks call it, and the `needy` get the lot as `source` has it in `own`.

    It arrives in a new buffer, so that a source which dies halfway costs nobody their state.
    """
    if needy and len(lot.holders) == group.size:
        capsule = Capsule(outline(lot.of(like)))
        if group.rank == source and own:
            capsule.fill(own, checksum(own))
        capsule.broadcast(group, source)
        return capsule if group.rank in needy else None
    if group.rank == source and own:
        for rank in needy:
            Capsule.send(own, checksum(own), group, rank)
    return Capsule.receive(group, source) if group.rank in needy else None
