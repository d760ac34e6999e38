"""The workers of all hosts: who is there, and who gets which rank."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer.process.channel import Message
from trainer.supervisor.host import Host


@dataclass(eq=False)
class Member:
    id: int
    host: Host
    heard_at: float
    moved_at: float
    pid: int | None = None
    ready: bool = False
    rank: int | None = None
    """None for a spare."""
    holds_state: bool = False
    dismissed: bool = False
    """It has been told to end, and has not yet."""
    ticks: int = -1
    waiting: bool = False
    activity: str | None = "starting"

    def send(self, type: str, /, **fields: Any) -> None:
        self.host.send(self.id, type, **fields)

    def note_beat(self, beat: Message, now: float) -> None:
        signs = beat["ticks"], beat["waiting"], beat["activity"]
        if signs != (self.ticks, self.waiting, self.activity):
            self.ticks, self.waiting, self.activity = signs
            self.moved_at = now


class WorkerPool:
    def __init__(self, local: Host, per_host: int) -> None:
        self.hosts = [local]
        """The first is this one. Only it is sure to see the run directory, so it has the leader."""
        self.members: dict[int, Member] = {}
        self._per_host = per_host
        self._ids = itertools.count()

    def __iter__(self) -> Iterator[Member]:
        """Those that have not been dismissed."""
        return iter([member for member in self.members.values() if not member.dismissed])

    @property
    def ranked(self) -> list[Member]:
        return [member for member in self if member.rank is not None]

    def is_local(self, member: Member) -> bool:
        return member.host is self.hosts[0]

    def hire(self, host: Host, up_to: int, now: float) -> None:
        present = sum(member.host is host for member in self.members.values())
        for _ in range(up_to - present):
            member = Member(next(self._ids), host, heard_at=now, moved_at=now)
            self.members[member.id] = member
            host.start(member.id)

    def dismiss(self, member: Member, with_stack: bool = False) -> None:
        member.dismissed, member.holds_state = True, False
        member.host.end(member.id, with_stack)

    def available(self) -> list[Member]:
        """A full team's worth of ready workers from each host, as far as it has them."""
        chosen = []
        for host in self.hosts:
            ready = [member for member in self if member.host is host and member.ready]
            chosen += sorted(ready, key=lambda member: member.rank is None)[: self._per_host]
        return chosen

    def expects_more(self) -> bool:
        """Whether a host that is short of workers has one on the way."""
        chosen = [member.host for member in self.available()]
        return any(
            (member.dismissed or not member.ready) and chosen.count(member.host) < self._per_host
            for member in self.members.values()
        )

    def line_up(self, team: list[Member]) -> list[Member]:
        """The team in rank order: host by host, and survivors where they were if that fits."""
        places: list[Member] = []
        for host in self.hosts:
            own = [member for member in team if member.host is host]
            ranks = range(len(places), len(places) + len(own))
            staying = {member.rank: member for member in own if member.rank in ranks}
            moving = iter([member for member in own if member.rank not in ranks])
            places += [staying.get(rank) or next(moving) for rank in ranks]
        return places

    def seat(self, team: list[Member]) -> list[Member]:
        """The team of a split model in rank order. A survivor's slices tie it to its rank."""
        seats = {member.rank: member for member in team if member.rank is not None}

        def distance(rank: int, host: Host) -> int:
            """A host's ranks are consecutive, as far as that can be."""
            first = rank - rank % self._per_host
            hosts = [seats[r].host for r in range(first, first + self._per_host) if r in seats]
            return 0 if host in hosts else 2 if hosts else 1

        for member in sorted(team, key=lambda member: self.hosts.index(member.host)):
            if member.rank is None:
                free = [rank for rank in range(len(team)) if rank not in seats]
                seats[min(free, key=partial(distance, host=member.host))] = member
        return [seats[rank] for rank in range(len(team))]
