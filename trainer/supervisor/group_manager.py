"""Hiring workers, and ordering groups of them.

Every recovery is the same act: order a new group. Its ranks then agree among themselves on the
newest state that can be trusted (`resilience.replica`).
"""

import time

from trainer.builder.autos import spares
from trainer.builder.plan import Plan
from trainer.process.channel import Message
from trainer.supervisor.host import Host
from trainer.supervisor.policy import Policy
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.worker_pool import Member, WorkerPool

_FAILED_STARTS = 3
_HIRING_PAUSE_SECONDS = 60.0
_SAVE_ATTEMPTS = 5


class NoTeamError(Exception):
    """The run cannot go on, for lack of workers."""


class GroupManager:
    def __init__(self, plan: Plan, pool: WorkerPool, policy: Policy, recorder: Recorder) -> None:
        self.generation = 0
        """The number of the latest group."""
        self.compiled = plan.spec.sink.compile is True
        self.compile_mishap = False
        """Compiling failed for a cause outside the config."""
        self.tainted = False
        """A corruption was found, and no group has gone back to a verified state since."""
        self.save_attempts = 0
        self._plan = plan
        self._spec = plan.spec.fault_tolerance
        self._pool = pool
        self._policy = policy
        self._recorder = recorder
        self._size = 0
        self._vacant_since: float | None = time.monotonic()
        self._failed_starts = 0
        self._hiring_paused_until = 0.0

    @property
    def vacant(self) -> bool:
        """Whether a new group is needed."""
        return self._vacant_since is not None

    def is_current(self, message: Message) -> bool:
        """Whether it comes from the latest group."""
        return bool(message["generation"] == self.generation)

    def vacate(self) -> None:
        self._vacant_since = self._vacant_since or time.monotonic()

    def hire(self, host: Host, with_spares: bool) -> None:
        extra = spares(self._plan) if with_spares else 0
        self._pool.hire(host, self._plan.spec.parallel.workers + extra, time.monotonic())

    def note_start(self, succeeded: bool) -> None:
        self._failed_starts = 0 if succeeded else self._failed_starts + 1
        hopeless = self._failed_starts >= _FAILED_STARTS
        self._hiring_paused_until = time.monotonic() + _HIRING_PAUSE_SECONDS if hopeless else 0.0

    def keep_training(self, now: float) -> None:
        """Order a group if one is needed or a larger one can be had, and keep spares ready."""
        if self._awaits_a_death():
            return
        # A run that cannot do with fewer workers keeps trying, until `max_recoveries` ends it.
        hiring = self._spec.replace_workers and (
            now >= self._hiring_paused_until or (self.vacant and not self._may_shrink())
        )
        if (self.vacant or self._size < self._plan.ranks) and self._regroup(now, hiring):
            return
        for host in self._pool.hosts if hiring else ():
            # A new spare can wait: starting it would slow the recovery down.
            self.hire(host, with_spares=not (self.vacant or self._recorder.recovering))

    def gather_to_save(self) -> bool:
        """Order those who hold the state to save it, and nothing else. False if that is futile."""
        pool = self._pool
        team = [member for member in pool if member.holds_state]
        if not team or self.save_attempts >= _SAVE_ATTEMPTS:
            return False
        if self._awaits_a_death():
            return True
        if self._plan.partition:
            team = self._fill_every_rank()
            if len(team) < self._plan.ranks:
                return self._failed_starts < _FAILED_STARTS
        elif not any(map(pool.is_local, team)):
            if self._failed_starts >= _FAILED_STARTS:
                return False
            self.hire(pool.hosts[0], with_spares=False)
            scribe = next((m for m in pool if pool.is_local(m) and m.ready), None)
            if scribe is None:
                return True
            team.append(scribe)
        self.save_attempts += 1
        self._order(team, "save")
        return True

    def _fill_every_rank(self) -> list[Member]:
        """It takes every rank to save a split model. This host stands in for a lost one."""
        pool, parallel = self._pool, self._plan.spec.parallel
        stand_ins = parallel.workers * (parallel.nodes - len(pool.hosts))
        for host in pool.hosts:
            wanted = parallel.workers + (stand_ins if host is pool.hosts[0] else 0)
            pool.hire(host, wanted, time.monotonic())
        team = pool.available()
        others = [m for m in pool if pool.is_local(m) and m.ready and m not in team]
        return team + sorted(others, key=lambda member: member.rank is None)[:stand_ins]

    def _awaits_a_death(self) -> bool:
        """Until a dismissed rank is dead, it may still write a checkpoint or hold a GPU."""
        return any(m.dismissed and m.rank is not None for m in self._pool.members.values())

    def _may_shrink(self) -> bool:
        allowed = self._spec.shrink or self._plan.spec.parallel.reproducible
        leader_at_hand = any(map(self._pool.is_local, self._pool.available()))
        return allowed and self.generation > 0 and leader_at_hand

    def _regroup(self, now: float, hiring: bool) -> bool:
        """Order the best group that can be had, unless a better one is worth waiting for."""
        pool, team = self._pool, self._pool.available()
        if len(team) < self._plan.ranks:
            complete = len(team) == len(pool.hosts) * self._plan.spec.parallel.workers
            if pool.expects_more() or (hiring and not complete):
                return False
            if not self._may_shrink():
                self._wait_for_hosts(now)
                return False
        if not self.vacant and len(team) <= self._size:
            return False
        if self._size and len(team) != self._size:
            text = f"Going on with {len(team)} of {self._plan.ranks} workers."
            self._recorder.event("resized", workers=len(team), message=text)
        self._order(team, "train")
        return True

    def _wait_for_hosts(self, now: float) -> None:
        nodes, timeout = self._plan.spec.parallel.nodes, self._spec.join_timeout
        first = self._policy.first_fault
        if first and not self._spec.replace_workers:
            lines = [str(first), first.stack.rstrip(), "fault_tolerance.replace_workers is off."]
            raise NoTeamError("\n".join(filter(None, lines)))
        if self._vacant_since is not None and now - self._vacant_since > timeout.amount:
            raise NoTeamError(
                f"Only {len(self._pool.hosts)} of {nodes} hosts are here after {timeout} "
                "(fault_tolerance.join_timeout)."
            )

    def _order(self, team: list[Member], goal: str) -> None:
        self.generation += 1
        self._size, self._vacant_since = len(team), None
        for member in self._pool:
            if member not in team:
                member.rank = None
        arrange = self._pool.seat if self._plan.partition else self._pool.line_up
        for rank, member in enumerate(arrange(team)):
            if rank != member.rank and goal == "train":
                self._recorder.event(
                    "worker_started", rank=rank, pid=member.pid, host=member.host.name
                )
            member.rank, member.moved_at = rank, time.monotonic()
            member.send(
                "order",
                generation=self.generation,
                rank=rank,
                size=len(team),
                goal=goal,
                compiled=self.compiled,
                compile_mishap=self.compile_mishap,
                tainted=self.tainted,
                skip=self._policy.skip,
            )
