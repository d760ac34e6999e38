"""Saves and loads a worker's checkpoints, and keeps broken weights out of them."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from torch import Tensor

from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.frozen import Fetch, FrozenFiles
from trainer.checkpoint.result import discard_result, result_path
from trainer.checkpoint.saver import Saver
from trainer.checkpoint.sharded import ShardGroup, read_into, restore_into, with_whole_weights
from trainer.checkpoint.store import CheckpointStore
from trainer.distributed.collectives import broadcast_json, gather_json
from trainer.distributed.group import Group
from trainer.engine.objective import Objective
from trainer.errors import RunError
from trainer.process.heartbeat import Heartbeat
from trainer.resilience.frozen import FrozenTensors
from trainer.state import AVERAGE, BEST, MODEL, Snapshot, TrainState

_DIVERGED_FACTOR = 100
"""Times the loss at the start."""
_REQUIRED_SAVE_PAUSES = (0.1, 1.0)
"""Seconds before each new attempt at a save that the run cannot do without."""


class Checkpointer:
    """Saves and loads checkpoints, refusing broken weights. It outlives worker groups.

    Rank 0 owns it. Under sharding every rank does: they make the same calls together, and rank 0
    decides.
    """

    def __init__(
        self,
        store: CheckpointStore,
        objective: Objective,
        probe_loss: Callable[[], float],
        heartbeat: Heartbeat,
        flush: Callable[[], None],
        frozen: FrozenTensors,
        copy_prefixes: Sequence[str],
    ) -> None:
        """`probe_loss` scores the live weights, and `flush` returns once the logs are written.

        `copy_prefixes` are those, besides `model/`, under which a checkpoint has the whole model.
        """
        self.store = store
        self.borrows = False
        """Whether it writes from a verified snapshot's memory, and so needs no copy of its own."""
        self._group = Group()
        self._objective = objective
        self._heartbeat = heartbeat
        self._flush = flush
        self._saver = Saver(store, objective=objective.definition)
        self._saved = set(store.steps())
        self._probe_loss = probe_loss
        self._sane_loss = math.inf
        self._start_step: int | None = None
        self._diverging = False
        self._finite_until: dict[str, int] = {}
        """For each large table, the mark up to which its rows are known to be finite."""
        self._frozen = frozen
        self._frozen_files = FrozenFiles(store, frozen.names)
        self._copy_prefixes = copy_prefixes

    def join(self, shards: ShardGroup, lends: bool) -> None:
        """Save and load together with the other ranks of a new sharded group."""
        self._saver.shards, self._group = shards, shards.group
        self._saved = set(self.store.steps())  # the last group's death may have ended a save
        self.borrows = lends and self.store.spec.background == "thread"

    def reserve(self, state: TrainState) -> None:
        """Get ready to save: note the starting loss, store frozen tensors and allocate."""
        if not any(gather_json(self._group, self._start_step is None)):
            return
        with self._heartbeat.slow_work("evaluating"):
            loss = self._probe_loss()
        with self._heartbeat.slow_work("saving"):
            self._store_frozen()  # if it fails, the first save tries again and reports it
        if self._start_step is None:
            self._start_step = state.progress.step
            self._sane_loss = _DIVERGED_FACTOR * max(loss, 1.0)
            if self.store.spec.every and not self.borrows:
                self._saver.reserve(state.to_save())

    def wait(self) -> None:
        with self._heartbeat.slow_work("saving"):
            self._saver.wait()

    def load(self, state: TrainState) -> Snapshot | None:
        """Load the newest good checkpoint. A sharded one is read straight into `state`."""
        with self._heartbeat.slow_work("loading"):
            self._saver.wait()
            frozen = {p + n for p in (MODEL, BEST, AVERAGE) for n in self._frozen.names}
            if shards := self._saver.shards:
                snapshot = restore_into(state.tensors, self.store, shards, frozen)
            else:
                snapshot = self.store.restore(frozen=frozen)
        self._saved = set(self.store.steps())
        return snapshot

    def load_frozen(self, first_weights: Callable[[], Fetch]) -> bool:
        """Fill the frozen tensors from the newest checkpoint. False if the run has none yet."""
        self._saver.wait()
        leads, files = self._group.is_leader, self._frozen_files
        if (step := broadcast_json(self._group, files.step_to_read() if leads else None)) is None:
            return False
        tensors = {MODEL + name: tensor for name, tensor in self._frozen.tensors.items()}
        read = partial(read_into, tensors, self.store, self._saver.shards, step)
        if damage := read():
            try:
                if leads:
                    files.repair(step, first_weights)
                damage = None
            except (Damaged, OSError) as error:
                damage = str(error)
            damage = broadcast_json(self._group, damage) or read()
        if damage:
            raise RunError(
                f"The frozen weights of step {step:,} are damaged: {damage}.\nPut a good copy of "
                f"the file in {self.store.checkpoint_dir.frozen}. No checkpoint was changed."
            )
        return True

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
        """Save the state, or a `lent` copy of it, unless it is saved already or has diverged.

        A `required` save is durable on return, or raises `RunError`. A `final` one is never pruned.
        """
        step = state.progress.step
        if not state.progress.has_trained:
            return
        if broadcast_json(self._group, step in self._saved and not required):
            return
        with self._heartbeat.slow_work("saving"):
            snapshot = lent or state.to_save()
            if not self._is_fit_to_save(snapshot, required):
                return
            # A resume cuts the log back to its checkpoint, but cannot fill a gap before it.
            if self._group.is_leader:
                self._flush()
            for pause in (*(_REQUIRED_SAVE_PAUSES if required else ()), None):
                try:
                    if not self._secure_frozen(step, required):
                        return
                    index = self._frozen_files.index
                    frozen = index.also_under(self._copy_prefixes) if index else None
                    score = self._score(state)
                    self._saver.save(snapshot, score, required, final, bool(lent), frozen)
                    if required:
                        # The last chance to repair them from memory. It is slow, so it comes last.
                        self._secure_frozen(step, required, hashed=True)
                    break
                except RunError:
                    if pause is None:
                        raise
                    time.sleep(pause)
            if self._group.is_leader and self._start_step not in (None, step):
                self._discard_result(step)
        self._saved = {step}

    def close(self) -> None:
        with self._heartbeat.slow_work("saving"):
            self._saver.close()

    def _secure_frozen(self, step: int, required: bool, hashed: bool = False) -> bool:
        """Store the frozen tensors if need be, and report a failure as that of the save."""
        if (failure := self._store_frozen(hashed)) is None:
            return True
        if self._group.is_leader:
            failure = self._saver.report_failure(step, failure, required)
        if required:
            raise RunError(broadcast_json(self._group, failure))
        return False

    def _store_frozen(self, hashed: bool = False) -> str | None:
        """Write the frozen tensors unless the disk has them. Returns the reason of a failure."""
        group, files, failure = self._group, self._frozen_files, None
        if not self._frozen.names or broadcast_json(
            group, group.is_leader and files.are_stored(hashed)
        ):
            return None
        self._saver.wait()
        is_new = broadcast_json(group, files.index is None)

        def store(weights: WholeWeights) -> None:
            nonlocal failure
            try:
                files.store(weights)
            except (OSError, RunError, MemoryError) as error:
                failure = str(error).rstrip(".") or "out of memory"

        if shards := self._saver.shards:
            with_whole_weights(self._frozen.tensors, shards.layout, group, store)
        else:
            store(WholeWeights.of(self._frozen.tensors))
        # New files have no earlier hash to prove them right.
        if is_new and not all(gather_json(group, self._frozen.are_intact())):
            files.index, failure = None, "the frozen weights have changed in memory"
        reason: str | None = broadcast_json(group, failure)
        return reason

    def _is_fit_to_save(self, snapshot: Snapshot, required: bool) -> bool:
        """Reject weights that have blown up, which would push good checkpoints out."""
        finite = all(gather_json(self._group, self._has_finite_weights(snapshot)))
        loss, sane = broadcast_json(
            self._group, [self._probe_loss() if finite else math.inf, self._sane_loss]
        )
        if required and not math.isfinite(loss):
            raise RunError(
                f"The weights or their loss are non-finite after step {snapshot.step:,}, which was "
                "not saved. Lower optimizer.lr, or set optimizer.clip_norm."
            )
        diverging = not required and (loss > sane or not math.isfinite(loss))
        if diverging and not self._diverging and self._group.is_leader:
            text = f"The loss has blown up by step {snapshot.step:,}. No saves until it is back."
            self.store.emit("checkpoint_withheld", step=snapshot.step, message=text)
        self._diverging = diverging
        return not diverging

    def _has_finite_weights(self, snapshot: Snapshot) -> bool:
        weights = {name: t for name, t in snapshot.tensors.items() if name.startswith(MODEL)}
        for name, mark in self._finite_until.items():
            weights[name] = weights[name][snapshot.changes[name].since(mark)]
        if finite := _are_finite(weights):
            self._finite_until = {n: c.mark() for n, c in snapshot.changes.items() if n in weights}
        return finite

    def _discard_result(self, step: int) -> None:
        """Remove the result of a run that trains further, once it has saved something newer."""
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
