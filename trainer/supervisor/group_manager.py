"""Starting workers, and forming them into groups.

Every recovery is the same act: form a new group. Its ranks then agree among themselves on the
newest state that can be trusted.
"""

import time

from trainer.builder.autos import spares
from trainer.builder.plan import Plan
from trainer.process.channel import Message
from trainer.supervisor.host import Host
from trainer.supervisor.policy import FaultPolicy
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.worker_pool import WorkerHandle, WorkerPool

_FAILED_STARTS = 3
_RESTART_PAUSE_SECONDS = 60.0
_SAVE_ATTEMPTS = 5


class NotEnoughWorkersError(Exception):
    """The run cannot go on, for lack of workers."""


class GroupManager:
    """Decides when to start workers, and which of them train together."""

    def __init__(
        self, plan: Plan, pool: WorkerPool, policy: FaultPolicy, recorder: Recorder
    ) -> None:
        self.generation = 0
        """The number of the latest group."""
        self.compiled = plan.spec.sink.compile is True
        self.compile_mishap = False
        """Compiling failed for a cause outside the config."""
        self.nondeterministic: str | None = None
        """An operator that was refused, as it has no deterministic kernel. It is allowed now."""
        self.tainted = False
        """A corruption was found, and no group has gone back to a verified state since."""
        self.save_attempts = 0
        self._plan = plan
        self._spec = plan.spec.fault_tolerance
        self._pool = pool
        self._policy = policy
        self._recorder = recorder
        self._size = 0
        self._disbanded_at: float | None = time.monotonic()
        self._failed_starts = 0
        self._starts_paused_until = 0.0

    @property
    def needs_group(self) -> bool:
        """Whether there is no working group at present."""
        return self._disbanded_at is not None

    def is_current(self, message: Message) -> bool:
        """Tell whether a message comes from the latest group."""
        return bool(message["generation"] == self.generation)

    def disband(self) -> None:
        """Mark the present group as ended, so that a new one is formed."""
        self._disbanded_at = self._disbanded_at or time.monotonic()

    def start_workers(self, host: Host, with_spares: bool) -> None:
        extra = spares(self._plan) if with_spares else 0
        self._pool.start_workers(host, self._plan.spec.parallel.workers + extra, time.monotonic())

    def note_start(self, succeeded: bool) -> None:
        """Record how a worker's start went. Several failures in a row pause further starts."""
        self._failed_starts = 0 if succeeded else self._failed_starts + 1
        hopeless = self._failed_starts >= _FAILED_STARTS
        self._starts_paused_until = time.monotonic() + _RESTART_PAUSE_SECONDS if hopeless else 0.0

    def keep_training(self, now: float) -> None:
        """Form a group if one is needed or a larger one can be had, and keep spares ready."""
        if self._rank_is_dying():
            return
        # A run that cannot do with fewer workers keeps trying, until `max_recoveries` ends it.
        replacing = self._spec.replace_workers and (
            now >= self._starts_paused_until or (self.needs_group and not self._may_shrink())
        )
        if (self.needs_group or self._size < self._plan.ranks) and self._regroup(now, replacing):
            return
        for host in self._pool.hosts if replacing else ():
            # A new spare can wait: starting it would slow the recovery down.
            self.start_workers(
                host, with_spares=not (self.needs_group or self._recorder.recovering)
            )

    def form_group_to_save(self) -> bool:
        """Form a group of those who hold the state, only to save it. False if that cannot work."""
        pool = self._pool
        chosen = [worker for worker in pool if worker.holds_state]
        if not chosen or self.save_attempts >= _SAVE_ATTEMPTS:
            return False
        if self._rank_is_dying():
            return True
        if self._plan.partition:
            chosen = self._fill_every_rank()
            if len(chosen) < self._plan.ranks:
                return self._failed_starts < _FAILED_STARTS
        elif not any(map(pool.is_local, chosen)):
            if self._failed_starts >= _FAILED_STARTS:
                return False
            self.start_workers(pool.hosts[0], with_spares=False)
            saver = next((w for w in pool if pool.is_local(w) and w.ready), None)
            if saver is None:
                return True
            chosen.append(saver)
        self.save_attempts += 1
        self._form_group(chosen, "save")
        return True

    def _fill_every_rank(self) -> list[WorkerHandle]:
        """Choose a worker for every rank, as a sharded save needs. Ours replace a lost host's."""
        pool, parallel = self._pool, self._plan.spec.parallel
        substitutes = parallel.workers * (parallel.nodes - len(pool.hosts))
        for host in pool.hosts:
            wanted = parallel.workers + (substitutes if host is pool.hosts[0] else 0)
            pool.start_workers(host, wanted, time.monotonic())
        chosen = pool.available()
        others = [w for w in pool if pool.is_local(w) and w.ready and w not in chosen]
        return chosen + sorted(others, key=lambda worker: worker.rank is None)[:substitutes]

    def _rank_is_dying(self) -> bool:
        """Tell whether a killed rank still lives, and so may write a checkpoint or hold a GPU."""
        return any(w.dying and w.rank is not None for w in self._pool.workers.values())

    def _may_shrink(self) -> bool:
        allowed = self._spec.shrink or self._plan.spec.parallel.reproducible
        leader_at_hand = any(map(self._pool.is_local, self._pool.available()))
        return allowed and self.generation > 0 and leader_at_hand

    def _regroup(self, now: float, replacing: bool) -> bool:
        """Form the best group that can be had, unless a better one is worth waiting for."""
        pool, chosen = self._pool, self._pool.available()
        if len(chosen) < self._plan.ranks:
            complete = len(chosen) == len(pool.hosts) * self._plan.spec.parallel.workers
            if pool.expects_more() or (replacing and not complete):
                return False
            if not self._may_shrink():
                self._wait_for_hosts(now)
                return False
        if not self.needs_group and len(chosen) <= self._size:
            return False
        if self._size and len(chosen) != self._size:
            text = f"Going on with {len(chosen)} of {self._plan.ranks} workers."
            self._recorder.event("resized", workers=len(chosen), message=text)
        self._form_group(chosen, "train")
        return True

    def _wait_for_hosts(self, now: float) -> None:
        nodes, timeout = self._plan.spec.parallel.nodes, self._spec.join_timeout
        first = self._policy.first_fault
        if first and not self._spec.replace_workers:
            lines = [str(first), first.stack.rstrip(), "fault_tolerance.replace_workers is off."]
            raise NotEnoughWorkersError("\n".join(filter(None, lines)))
        if self._disbanded_at is not None and now - self._disbanded_at > timeout.amount:
            raise NotEnoughWorkersError(
                f"Only {len(self._pool.hosts)} of {nodes} hosts are here after {timeout} "
                "(fault_tolerance.join_timeout)."
            )

    def _form_group(self, chosen: list[WorkerHandle], goal: str) -> None:
        self.generation += 1
        self._size, self._disbanded_at = len(chosen), None
        for worker in self._pool:
            if worker not in chosen:
                worker.rank = None
        arrange = (
            self._pool.assign_sharded_ranks if self._plan.partition else self._pool.assign_ranks
        )
        for rank, worker in enumerate(arrange(chosen)):
            if rank != worker.rank and goal == "train":
                self._recorder.event(
                    "worker_started", rank=rank, pid=worker.pid, host=worker.host.name
                )
            worker.rank, worker.progressed_at = rank, time.monotonic()
            worker.send(
                "order",
                generation=self.generation,
                rank=rank,
                size=len(chosen),
                goal=goal,
                compiled=self.compiled,
                compile_mishap=self.compile_mishap,
                nondeterministic=self.nondeterministic,
                tainted=self.tainted,
                skip=self._policy.skip,
            )
