"""The leader's access to the checkpoints, which keeps broken weights out of them."""

import math
import time
from collections.abc import Callable, Mapping

from torch import Tensor

from trainer.checkpoint.result import discard_result, result_path
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.engine.objective import Objective
from trainer.errors import RunError
from trainer.runtime.pulse import Pulse
from trainer.state import MODEL, Snapshot, TrainState

_DIVERGED_FACTOR = 100
"""Times the loss at the start."""
_REQUIRED_SAVE_PAUSES = (0.1, 1.0)
"""Seconds before each new attempt at a save that the run cannot do without."""


class Vault:
    """It outlives the groups that this worker leads."""

    def __init__(
        self,
        store: CheckpointStore,
        objective: Objective,
        gauge: Callable[[], float],
        pulse: Pulse,
        flush: Callable[[], None],
    ) -> None:
        """`gauge` gives a loss of the live weights. `flush` returns once the logs are written."""
        self.store = store
        self._objective = objective
        self._pulse = pulse
        self._flush = flush
        self._saver = Saver(store)
        self._saved = set(store.steps())
        self._gauge = gauge
        self._sane_loss = math.inf
        self._start_step: int | None = None
        self._diverging = False

    def reserve(self, state: TrainState) -> None:
        """Get ready to save a run that goes on from `state`."""
        if self._start_step is None:
            self._start_step = state.progress.step
            with self._pulse.slowly("evaluating"):
                self._sane_loss = _DIVERGED_FACTOR * max(self._gauge(), 1.0)
            if self.store.spec.every:
                self._saver.reserve(state.snapshot())

    def wait(self) -> None:
        with self._pulse.slowly("saving"):
            self._saver.wait()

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
            if not self._is_fit_to_save(snapshot, required):
                return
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
            if self._start_step not in (None, step):
                self._discard_result(step)
        self._saved = {step}

    def close(self) -> None:
        with self._pulse.slowly("saving"):
            self._saver.close()

    def _is_fit_to_save(self, snapshot: Snapshot, required: bool) -> bool:
        """Weights that have blown up would push good checkpoints out, and be resumed from."""
        loss = self._gauge() if _are_finite(snapshot.under(MODEL)) else math.inf
        if required and not math.isfinite(loss):
            raise RunError(
                f"The weights or their loss are non-finite after step {snapshot.step:,}, which was "
                "not saved. Lower optimizer.lr, or set optimizer.clip_norm."
            )
        diverging = not required and (loss > self._sane_loss or not math.isfinite(loss))
        if diverging and not self._diverging:
            text = f"The loss has blown up by step {snapshot.step:,}. No saves until it is back."
            self.store.emit("checkpoint_withheld", step=snapshot.step, message=text)
        self._diverging = diverging
        return not diverging

    def _discard_result(self, step: int) -> None:
        """A run that trains further keeps its old result until it has saved something newer."""
        if result_path(self.store.run):
            self._saver.wait()
            if step in self.store.steps():
                discard_result(self.store.run, self.store.spec)

    def _score(self, state: TrainState) -> float | None:
        progress = state.progress
        evaluated = progress.metrics_step == progress.step
        return self._objective.score(progress.metrics) if evaluated else None


def _are_finite(tensors: Mapping[str, Tensor]) -> bool:
    # A sum is the cheapest way to see a NaN or an infinity, but can itself overflow.
    return all(tensor.sum().isfinite() or tensor.isfinite().all() for tensor in tensors.values())
