"""Detecting hangs."""

from trainer.schema.fault_tolerance import FaultToleranceSpec
from trainer.supervisor.worker_pool import WorkerHandle, WorkerPool

_UNEXPLAINED_BREAK_SECONDS = 1.0
_OWN_STALL_SECONDS = 0.5


class Watchdog:
    """Tells a worker that is stuck from those that are slow, or that wait for it."""

    def __init__(self, spec: FaultToleranceSpec, pool: WorkerPool, now: float) -> None:
        self._spec = spec
        self._pool = pool
        self._looked_at = now
        self._break: tuple[int, float, str] | None = None

    def note_break(self, generation: int, reason: str, now: float) -> None:
        """Record that a collective failed. Usually a peer's exit explains it a moment later."""
        if self._break is None or self._break[0] < generation:
            self._break = generation, now, reason

    def stuck_workers(self, now: float) -> list[tuple[WorkerHandle, str]]:
        """Return the workers that hang, each with a reason. Call it at every turn."""
        stall, self._looked_at = now - self._looked_at, now
        if stall > _OWN_STALL_SECONDS:
            # Nobody is to blame for time in which the supervisor itself stood still.
            for worker in self._pool:
                worker.heard_at = min(worker.heard_at + stall, now)
                worker.progressed_at = min(worker.progressed_at + stall, now)
        return [(worker, why) for worker in self._pool if (why := self._is_stuck(worker, now))]

    def link_failure(self, generation: int) -> str | None:
        """Return why the group cannot go on, if no single worker is at fault."""
        # Only heartbeats count as time here: a silent worker's own timeout must come first.
        ranked, timeout = self._pool.ranked, self._spec.hang_timeout
        if all(w.waiting and w.heard_at - w.progressed_at > timeout.amount for w in ranked):
            return f"All ranks have waited for each other for {timeout}"
        if self._break and self._break[0] == generation:
            _, since, reason = self._break
            if all(w.heard_at - since > _UNEXPLAINED_BREAK_SECONDS for w in ranked):
                return f"A connection between ranks broke: {reason}"
        return None

    def _is_stuck(self, worker: WorkerHandle, now: float) -> str | None:
        spec = self._spec
        if now - worker.heard_at > spec.hang_timeout.amount:
            return f"sent no heartbeat for {spec.hang_timeout}"
        limit = spec.slow_timeout if worker.activity else spec.hang_timeout
        if not worker.waiting and now - worker.progressed_at > limit.amount:
            return f"has been {worker.activity or 'in one step'} for {limit}"
        return None
