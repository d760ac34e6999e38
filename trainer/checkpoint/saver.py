"""Saving from the training loop, which waits only for a copy."""

import json
import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from torch import Tensor

from trainer.checkpoint.arrays import Array
from trainer.checkpoint.manifest import Label
from trainer.checkpoint.mirror import Follower
from trainer.checkpoint.retention import best_steps
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.tensors import to_array, untie
from trainer.checkpoint.writer import Draft, Writer
from trainer.checkpoint.writer_process import WriterProcess
from trainer.errors import RunError
from trainer.rundir.files import strict_json
from trainer.state import BEST, MODEL, Snapshot

_SAVE_ERRORS = (OSError, RunError, MemoryError)
_QUIET_SECONDS = 60
"""Failures in a row are all logged, but shown no more often than this."""


class Saver:
    """Used from one thread. One save is under way at a time, so memory is bounded by one copy."""

    def __init__(self, store: CheckpointStore, clock: Callable[[], float] = time.time) -> None:
        self._store = store
        self._spec = store.spec
        self._clock = clock
        self._writer = Writer(store.shelf, store.spec, store.key, store.emit)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[None] | None = None
        self._under_way: Label | None = None
        self._warned_at = -math.inf
        self._staging: Staging | None = None
        self._process: WriterProcess | None = None
        self._follower = Follower(store.run, store.spec, store.emit) if store.spec.mirror else None

    def reserve(self, snapshot: Snapshot) -> None:
        """Ready the buffer in the background, so that the first save is as quick as the rest."""
        if self._spec.background == "none":
            return
        self.wait()
        tensors, _ = _selected(snapshot, whole=not self._spec.weights_only)
        # The first save tries again, and reports it.
        with suppress(*_SAVE_ERRORS):
            self._pending = self._thread.submit(self._staging_for(tensors).touch)

    def would_be_best(self, score: float) -> bool:
        """Whether a checkpoint with this score would be one of the `checkpoint.best`."""
        if not self._spec.best or not math.isfinite(score):
            return False
        # Read first: by the time the shelf is listed, this save may have ended.
        under_way = self._under_way
        scores = {step: label.score for step, label in self._store.shelf.labels().items()}
        if under_way and under_way.score is not None:
            scores[under_way.step] = under_way.score
        last = max(scores, default=0) + 1
        return last in best_steps({**scores, last: score}, self._spec.best)

    def save(
        self,
        snapshot: Snapshot,
        score: float | None = None,
        required: bool = False,
        pinned: bool = False,
    ) -> None:
        """Store `snapshot`, whose tensors may change once this returns.

        A higher `score` is better. A `required` save holds the whole state and is durable on
        return, or raises `RunError`; any other failure is a warning. A `pinned` one always stays.
        """
        began = time.perf_counter()
        self.wait()
        whole = required or pinned or self._wants_whole_state(snapshot.step)
        label = Label(
            step=snapshot.step,
            time=self._clock(),
            contents="state" if whole else "weights",
            score=float(score) if score is not None and math.isfinite(score) else None,
            pinned=pinned,
        )
        tensors, tied = _selected(snapshot, whole)
        progress = json.loads(strict_json(snapshot.progress))
        try:
            if required or self._spec.background == "none":
                written = self._writer.write(Draft(label, progress, self._view(tensors), tied))
                self._saved(label, written, began, stall=time.perf_counter() - began)
            else:
                draft = Draft(label, progress, self._stage(tensors), tied)
                stall = time.perf_counter() - began
                self._under_way = label
                self._pending = self._thread.submit(self._write_staged, draft, began, stall)
        except _SAVE_ERRORS as error:
            self._failed(label, error, required)

    def wait(self) -> None:
        """Return once the save under way is durable or has failed."""
        if self._pending:
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        """Wait for the last save and for the mirror, and free everything."""
        try:
            self.wait()
        finally:
            self._release()
            self._thread.shutdown()
            if self._follower:
                self._follower.close()

    def _wants_whole_state(self, step: int) -> bool:
        if not self._spec.weights_only:
            return True
        # Weights alone must not replace a state that could be resumed.
        with suppress(RunError):
            return self._store.shelf.manifest(step).resumable
        return False

    def _view(self, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        if any(tensor.is_cuda for tensor in tensors.values()):
            return self._stage(tensors)
        return {name: to_array(tensor) for name, tensor in tensors.items()}

    def _stage(self, tensors: Mapping[str, Tensor]) -> dict[str, Array]:
        staging = self._staging_for(tensors)
        staging.fill(tensors)
        return staging.arrays

    def _staging_for(self, tensors: Mapping[str, Tensor]) -> Staging:
        if self._staging is None or not self._staging.fits(tensors):
            self._release()
            self._staging = staging = Staging(tensors, shared=self._spec.background == "process")
            if staging.descriptor is not None:
                self._process = WriterProcess(self._writer, staging.descriptor, staging.offsets)
        return self._staging

    def _release(self) -> None:
        if self._process:
            self._process.close()
        if self._staging:
            self._staging.release()
        self._process = self._staging = None

    def _write_staged(self, draft: Draft, began: float, stall: float) -> None:
        try:
            written = (self._process or self._writer).write(draft)
        except _SAVE_ERRORS as error:
            self._failed(draft.label, error, required=False)
        else:
            self._saved(draft.label, written, began, stall)
        finally:
            self._under_way = None

    def _saved(self, label: Label, written: int, began: float, stall: float) -> None:
        self._warned_at = -math.inf
        self._store.emit(
            "checkpoint_saved",
            step=label.step,
            stall_seconds=stall,
            seconds=time.perf_counter() - began,
            bytes_written=written,
            contents=label.contents,
        )
        if self._follower:
            self._follower.notify()

    def _failed(self, label: Label, error: BaseException, required: bool) -> None:
        reason = str(error).rstrip(".") or "out of memory"
        message = (
            f"Step {label.step} could not be saved in {self._store.shelf.path}: {reason}. "
            "The earlier checkpoints are kept."
        )
        warning = {}
        if not required and time.monotonic() - self._warned_at >= _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            warning["message"] = f"{message} Training goes on, and the next save will try again."
        self._store.emit("checkpoint_failed", step=label.step, reason=reason, **warning)
        if required:
            raise RunError(message) from None


def _selected(snapshot: Snapshot, whole: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors = snapshot.tensors
    return untie({n: t for n, t in tensors.items() if whole or n.startswith((MODEL, BEST))})
