"""Decides when the state is verified and saved."""

from dataclasses import dataclass

from trainer.distributed.group import Group
from trainer.engine.alarms import Alarm
from trainer.engine.callback import Boundary, Callback
from trainer.engine.timeline import Timeline
from trainer.resilience.checkpointer import Checkpointer
from trainer.resilience.replica import Replica
from trainer.schema.run import RunSpec


@dataclass
class SaveCallback(Callback):
    """Verifies and saves the state when either is due. Nothing is saved before it is verified."""

    spec: RunSpec
    timeline: Timeline
    replica: Replica
    group: Group
    checkpointer: Checkpointer | None
    """Only the leader has one, unless the model is sharded."""

    _saves: int = 0

    name = "save"

    def next_due(self, step: int) -> int | None:
        intervals = [self.spec.checkpoint.every]
        if self.group.size > 1:
            intervals.append(self.spec.fault_tolerance.verify_every)
        dues = [self.timeline.next_due(interval, step) for interval in intervals if interval]
        return min(filter(None, dues), default=None)

    def after_sink(self, boundary: Boundary) -> None:
        every, verify_every = self.spec.checkpoint.every, self.spec.fault_tolerance.verify_every
        saves = (
            boundary.last
            or Alarm.SAVE in boundary.alarms
            or (every is not None and self.timeline.is_due(every, boundary.step))
            or self._among_the_best()
        )
        if saves or self.timeline.is_due(verify_every, boundary.step):
            # The first and last saves read all of a table, with rows that no step has checked.
            self.replica.verify(self.group, thorough=boundary.last or (saves and not self._saves))
        self._saves += saves
        if saves and self.checkpointer:
            lent = self.replica.lend(self.group) if self.checkpointer.borrows else None
            self.checkpointer.save(self.replica.state, boundary.last, boundary.finished, lent)

    def _among_the_best(self) -> bool:
        state = self.replica.state
        if not self.spec.checkpoint.best or state.progress.metrics_step != state.progress.step:
            return False
        verdict = (
            self.group.is_leader
            and self.checkpointer is not None
            and self.checkpointer.deserves_save(state)
        )
        return bool(self.group.gather_ints([int(verdict)])[0][0])
