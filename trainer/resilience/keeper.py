"""When the state is verified and saved. Nothing is saved that was not verified first."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.engine.alarms import Alarm
from trainer.engine.callback import Boundary, Callback
from trainer.engine.objective import Objective
from trainer.engine.timeline import Timeline
from trainer.errors import RunError
from trainer.resilience.replica import Replica
from trainer.runtime.group import Group
from trainer.runtime.pulse import Pulse
from trainer.spec.run import RunSpec
from trainer.state import MODEL, Snapshot, TrainState

_REQUIRED_SAVE_PAUSES = (0.1, 1.0)
"""Seconds before each new attempt at a save that the run cannot do without."""


class Vault:
    """The leader's access to the checkpoints. It outlives the groups that this worker leads."""

    def __init__(
        self, store: CheckpointStore, objective: Objective, pulse: Pulse, flush: Callable[[], None]
    ) -> None:
        """`flush` returns once the rows logged so far are in their file."""
        self.store = store
        self._objective = objective
        self._pulse = pulse
        self._flush = flush
        self._saver = Saver(store)
        self._saved = set(store.steps())

    def load(self) -> Snapshot | None:
        with self._pulse.slowly("loading"):
            self._saver.wait()
            snapshot = self.store.restore()
        self._saved = set(self.store.steps())
        return snapshot

    def deserves_save(self, state: TrainState) -> bool:
        """Whether this step was evaluated, and is one of the `checkpoint.best`."""
        score = self._score(state)
        return score is not None and self._saver.would_be_best(score)

    def save(self, state: TrainState, required: bool = False, final: bool = False) -> None:
        step = state.progress.step
        if not step or (step in self._saved and not required):
            return
        with self._pulse.slowly("saving"):
            snapshot = state.snapshot()
            _refuse_nonfinite(snapshot)
            # A resume cuts the log back to its checkpoint, but cannot fill a gap before it.
            self._flush()
            for pause in (*(_REQUIRED_SAVE_PAUSES if required else ()), None):
                try:
                    self._saver.save(snapshot, self._score(state), required, pinned=final)
                    break
                except RunError:
                    if pause is None:
                        raise
                    time.sleep(pause)
        self._saved = {step}

    def close(self) -> None:
        with self._pulse.slowly("saving"):
            self._saver.close()

    def _score(self, state: TrainState) -> float | None:
        progress = state.progress
        evaluated = progress.metrics_step == progress.step
        return self._objective.score(progress.metrics) if evaluated else None


def _refuse_nonfinite(snapshot: Snapshot) -> None:
    for name, tensor in snapshot.under(MODEL).items():
        # A sum is the cheapest way to see a NaN or an infinity, but can itself overflow.
        if not tensor.sum().isfinite() and not tensor.isfinite().all():
            raise RunError(
                f"The weights ({name}) are non-finite after step {snapshot.step}, and were not "
                "saved. Try a lower optimizer.lr, or optimizer.clip_norm."
            )


@dataclass
class Keeper(Callback):
    spec: RunSpec
    timeline: Timeline
    replica: Replica
    group: Group
    vault: Vault | None
    """Only the leader has one."""

    name = "keeper"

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
            self.replica.verify(self.group)
        if saves and self.vault:
            self.vault.save(self.replica.state, required=boundary.last, final=boundary.finished)

    def _among_the_best(self) -> bool:
        state = self.replica.state
        if not self.spec.checkpoint.best or state.progress.metrics_step != state.progress.step:
            return False
        verdict = self.vault is not None and self.vault.deserves_save(state)
        return bool(self.group.share([int(verdict)])[0][0])
