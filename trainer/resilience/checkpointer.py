"""A worker's access to the checkpoints, which keeps broken weights out of them."""

import math
import time
from collections.abc import Callable, Mapping

from torch import Tensor

from trainer.checkpoint.result import discard_result, result_path
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.sharded import Team, restore_into
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.collectives import announce, poll
from trainer.distributed.group import Group
from trainer.engine.objective import Objective
from trainer.errors import RunError
from trainer.process.heartbeat import Heartbeat
from trainer.state import MODEL, Snapshot, TrainState

_DIVERGED_FACTOR = 100
"""Times the loss at the start."""
_REQUIRED_SAVE_PAUSES = (0.1, 1.0)
"""Seconds before each new attempt at a save that the run cannot do without."""


class Checkpointer:
    """It outlives groups. The leader alone has one, unless the model is split: then all ranks do,
    they make the same calls together, and the leader decides."""

    def __init__(
        self,
        store: CheckpointStore,
        objective: Objective,
        gauge: Callable[[], float],
        heartbeat: Heartbeat,
        flush: Callable[[], None],
    ) -> None:
        """`gauge` gives a loss of the live weights. `flush` returns once the logs are written."""
        self.store = store
        self.borrows = False
        """Whether it writes from a verified snapshot's memory, and so needs no copy of its own."""
        self._group = Group()
        self._objective = objective
        self._heartbeat = heartbeat
        self._flush = flush
        self._saver = Saver(store, objective=objective.definition)
        self._saved = set(store.steps())
        self._gauge = gauge
        self._sane_loss = math.inf
        self._start_step: int | None = None
        self._diverging = False

    def join(self, team: Team, verifies: bool) -> None:
        self._saver.team, self._group = team, team.group
        self._saved = set(self.store.steps())  # the last group's death may have ended a save
        self.borrows = verifies and self.store.spec.background == "thread"

    def reserve(self, state: TrainState) -> None:
        """Get ready to save a run that goes on from `state`."""
        if not any(poll(self._group, self._start_step is None)):
            return
        with self._heartbeat.slowly("evaluating"):
            loss = self._gauge()
        if self._start_step is None:
            self._start_step = state.progress.step
            self._sane_loss = _DIVERGED_FACTOR * max(loss, 1.0)
            if self.store.spec.every and not self.borrows:
                self._saver.reserve(state.snapshot())

    def wait(self) -> None:
        with self._heartbeat.slowly("saving"):
            self._saver.wait()

    def load(self, state: TrainState) -> Snapshot | None:
        with self._heartbeat.slowly("loading"):
            self._saver.wait()
            team = self._saver.team
            snapshot = (
                restore_into(state.tensors, self.store, team) if team else self.store.restore()
            )
        self._saved = set(self.store.steps())
        return snapshot

    def deserves_save(self, state: TrainState) -> bool:
        """Whether this step was evaluated, and is one of the `checkpoint.best`."""
        score = self._score(state)
        return score is not None and self._saver.would_be_best(score)

    def save(
        self,
        state: TrainState,
        required: bool = False,
        final: bool = False,
        lent: Snapshot | None = None,
    ) -> None:
        step = state.progress.step
        if not step or announce(self._group, step in self._saved and not required):
            return
        with self._heartbeat.slowly("saving"):
            snapshot = lent or state.snapshot()
            if not self._is_fit_to_save(snapshot, required):
                return
            # A resume cuts the log back to its checkpoint, but cannot fill a gap before it.
            if self._group.leads:
                self._flush()
            for pause in (*(_REQUIRED_SAVE_PAUSES if required else ()), None):
                try:
                    self._saver.save(snapshot, self._score(state), required, final, bool(lent))
                    break
                except RunError:
                    if pause is None:
                        raise
                    time.sleep(pause)
            if self._group.leads and self._start_step not in (None, step):
                self._discard_result(step)
        self._saved = {step}

    def close(self) -> None:
        with self._heartbeat.slowly("saving"):
            self._saver.close()

    def _is_fit_to_save(self, snapshot: Snapshot, required: bool) -> bool:
        """Weights that have blown up would push good checkpoints out, and be resumed from."""
        finite = all(poll(self._group, _are_finite(snapshot.under(MODEL))))
        loss, sane = announce(self._group, [self._gauge() if finite else math.inf, self._sane_loss])
        if required and not math.isfinite(loss):
            raise RunError(
                f"The weights or their loss are non-finite after step {snapshot.step:,}, which was "
                "not saved. Lower optimizer.lr, or set optimizer.clip_norm."
            )
        diverging = not required and (loss > sane or not math.isfinite(loss))
        if diverging and not self._diverging and self._group.leads:
            text = f"The loss has blown up by step {snapshot.step:,}. No saves until it is back."
            self.store.emit("checkpoint_withheld", step=snapshot.step, message=text)
        self._diverging = diverging
        return not diverging

    def _discard_result(self, step: int) -> None:
        """A run that trains further keeps its old result until it has saved something newer."""
        if result_path(self.store.run):
            self._saver.wait()
            if step in self.store.steps():
                discard_result(self.store.run)

    def _score(self, state: TrainState) -> float | None:
        progress = state.progress
        evaluated = progress.metrics_step == progress.step
        return self._objective.score(progress.metrics) if evaluated else None


def _are_finite(tensors: Mapping[str, Tensor]) -> bool:
    # A sum is the cheapest way to see a NaN or an infinity, but can itself overflow.
    return all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in tensors.values())
