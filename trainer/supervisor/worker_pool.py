"""The workers of all hosts, and their ranks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from trainer.process.channel import Message
from trainer.supervisor.host import Host


@dataclass(eq=False)
class WorkerHandle:
    """What the supervisor knows of one worker process."""

    id: int
    host: Host
    heard_at: float
    progressed_at: float
    pid: int | None = None
    ready: bool = False
    rank: int | None = None
    """None for a spare."""
    holds_state: bool = False
    dying: bool = False
    """It has been killed, and has not yet exited."""
    ticks: int = -1
    waiting: bool = False
    activity: str | None = "starting"

    def send(self, type: str, /, **fields: Any) -> None:
        self.host.send(self.id, type, **fields)

    def note_heartbeat(self, beat: Message, now: float) -> None:
        signs = beat["ticks"], beat["waiting"], beat["activity"]
        if signs != (self.ticks, self.waiting, self.activity):
            self.ticks, self.waiting, self.activity = signs
            self.progressed_at = now


class WorkerPool:
    """Starts and kills workers, and assigns ranks to them."""

    def __init__(self, local: Host, per_host: int) -> None:
        self.hosts = [local]
        """The first is this one. Only it is sure to see the run directory, so it has rank 0."""
        self.workers: dict[int, WorkerHandle] = {}
        self._per_host = per_host
        self._ids = itertools.count()

    def __iter__(self) -> Iterator[WorkerHandle]:
        """Iterate over the workers that have not been killed."""
        return iter([worker for worker in self.workers.values() if not worker.dying])

    @property
    def ranked(self) -> list[WorkerHandle]:
        return [worker for worker in self if worker.rank is not None]

    def is_local(self, worker: WorkerHandle) -> bool:
        return worker.host is self.hosts[0]

    def start_workers(self, host: Host, up_to: int, now: float) -> None:
        """Start workers on `host` until it has `up_to`."""
        present = sum(worker.host is host for worker in self.workers.values())
        for _ in range(up_to - present):
            worker = WorkerHandle(next(self._ids), host, heard_at=now, progressed_at=now)
            self.workers[worker.id] = worker
            host.start(worker.id)

    def kill(self, worker: WorkerHandle, with_stack: bool = False) -> None:
        worker.dying, worker.holds_state = True, False
        worker.host.end(worker.id, with_stack)

    def available(self) -> list[WorkerHandle]:
        """Choose up to `per_host` ready workers of each host, preferring those with a rank."""
        chosen = []
        for host in self.hosts:
            ready = [worker for worker in self if worker.host is host and worker.ready]
            chosen += sorted(ready, key=lambda worker: worker.rank is None)[: self._per_host]
        return chosen

    def expects_more(self) -> bool:
        """Tell whether a host that is short of workers has one on the way."""
        chosen = [worker.host for worker in self.available()]
        return any(
            (worker.dying or not worker.ready) and chosen.count(worker.host) < self._per_host
            for worker in self.workers.values()
        )

    def assign_ranks(self, chosen: list[WorkerHandle]) -> list[WorkerHandle]:
        """Put workers in rank order: host by host, and survivors where they were if that fits."""
        places: list[WorkerHandle] = []
        for host in self.hosts:
            own = [worker for worker in chosen if worker.host is host]
            ranks = range(len(places), len(places) + len(own))
            staying = {worker.rank: worker for worker in own if worker.rank in ranks}
            moving = iter([worker for worker in own if worker.rank not in ranks])
            places += [staying.get(rank) or next(moving) for rank in ranks]
        return places

    def assign_sharded_ranks(self, chosen: list[WorkerHandle]) -> list[WorkerHandle]:
        """Put a sharded model's workers in rank order. A survivor's shards tie it to its rank."""
        by_rank = {worker.rank: worker for worker in chosen if worker.rank is not None}

        def distance(rank: int, host: Host) -> int:
            """Rate a free rank for a host, so that each host's ranks stay consecutive."""
            first = rank - rank % self._per_host
            hosts = [by_rank[r].host for r in range(first, first + self._per_host) if r in by_rank]
            return 0 if host in hosts else 2 if hosts else 1

        for worker in sorted(chosen, key=lambda worker: self.hosts.index(worker.host)):
            if worker.rank is None:
                free = [rank for rank in range(len(chosen)) if rank not in by_rank]
                by_rank[min(free, key=partial(distance, host=worker.host))] = worker
        return [by_rank[rank] for rank in range(len(chosen))]
