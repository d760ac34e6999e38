"""Telling the worker that is stuck from those that are slow, or that wait for it."""

from trainer.schema.fault_tolerance import FaultToleranceSpec
from trainer.supervisor.worker_pool import Member, WorkerPool

_UNEXPLAINED_BREAK_SECONDS = 1.0
_OWN_STALL_SECONDS = 0.5


class Watchdog:
    def __init__(self, spec: FaultToleranceSpec, pool: WorkerPool, now: float) -> None:
        self._spec = spec
        self._pool = pool
        self._looked_at = now
        self._break: tuple[int, float, str] | None = None

    def note_break(self, generation: int, reason: str, now: float) -> None:
        """A rank's collective failed. Usually the cause shows a moment later, as a peer's exit."""
        if self._break is None or self._break[0] < generation:
            self._break = generation, now, reason

    def stuck_members(self, now: float) -> list[tuple[Member, str]]:
        """To be asked at every turn."""
        stall, self._looked_at = now - self._looked_at, now
        if stall > _OWN_STALL_SECONDS:
            # Nobody is to blame for time in which the supervisor itself stood still.
            for member in self._pool:
                member.heard_at = min(member.heard_at + stall, now)
                member.moved_at = min(member.moved_at + stall, now)
        return [(member, why) for member in self._pool if (why := self._is_stuck(member, now))]

    def link_failure(self, generation: int) -> str | None:
        """Why the group cannot go on, if no single worker is at fault."""
        # Only heartbeats count as time here: a silent worker's own timeout must come first.
        ranked, timeout = self._pool.ranked, self._spec.hang_timeout
        if all(m.waiting and m.heard_at - m.moved_at > timeout.amount for m in ranked):
            return f"All ranks have waited for each other for {timeout}"
        if self._break and self._break[0] == generation:
            _, since, reason = self._break
            if all(m.heard_at - since > _UNEXPLAINED_BREAK_SECONDS for m in ranked):
                return f"A connection between ranks broke: {reason}"
        return None

    def _is_stuck(self, member: Member, now: float) -> str | None:
        spec = self._spec
        if now - member.heard_at > spec.hang_timeout.amount:
            return f"sent no heartbeat for {spec.hang_timeout}"
        limit = spec.slow_timeout if member.activity else spec.hang_timeout
        if not member.waiting and now - member.moved_at > limit.amount:
            return f"has been {member.activity or 'in one step'} for {limit}"
        return None
