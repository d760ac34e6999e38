"""Saving from the training loop, which waits only for a copy."""

import json
import math
import secrets
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from trainer.checkpoint.format.arrays import Array
from trainer.checkpoint.format.manifest import Label
from trainer.checkpoint.format.tensors import to_array, untie
from trainer.checkpoint.mirror import Follower
from trainer.checkpoint.retention import best_steps, scores_by
from trainer.checkpoint.sharded import Team
from trainer.checkpoint.staging import Staging
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.writer import Draft, Receipt, Share, Writer
from trainer.checkpoint.writer_process import WriterProcess
from trainer.distributed.collectives import announce
from trainer.distributed.group import GroupBrokenError
from trainer.errors import RunError
from trainer.rundir.files import strict_json
from trainer.state import AVERAGE, BEST, MODEL, Snapshot

_SAVE_ERRORS = (OSError, RunError, MemoryError)
_QUIET_SECONDS = 60
"""Failures in a row are all logged, but shown no more often than this."""


class Saver:
    """Used from one thread. One save is under way at a time, so memory is bounded by one copy."""

    def __init__(
        self,
        store: CheckpointStore,
        clock: Callable[[], float] = time.time,
        objective: str | None = None,
    ) -> None:
        """`objective` is what the scores of its saves measure."""
        self.team: Team | None = None
        """With one, `save` is a collective, and each rank writes its share."""
        self._store = store
        self._spec = store.spec
        self._clock = clock
        self._objective = objective
        self._writer = Writer(store.checkpoint_dir, store.spec, store.key, store.emit)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[Any] | None = None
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
        tensors = self.team.share(tensors)[0] if self.team else tensors
        # The first save tries again, and reports it.
        with suppress(*_SAVE_ERRORS):
            self._pending = self._thread.submit(self._staging_for(tensors).touch)

    def would_be_best(self, score: float) -> bool:
        """Whether a checkpoint with this score would be one of the `checkpoint.best`."""
        if not self._spec.best or not math.isfinite(score):
            return False
        # Read first: by the time the shelf is listed, this save may have ended.
        under_way = self._under_way
        scores = scores_by(self._objective, self._store.checkpoint_dir.labels().values())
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
        lent: bool = False,
    ) -> None:
        """Store `snapshot`, whose tensors may change once this returns, unless they are `lent`.

        A higher `score` is better. A `required` save holds the whole state and is durable on
        return, or raises `RunError`; any other failure is a warning. A `pinned` one always stays.
        """
        began = time.perf_counter()
        self.wait()
        whole = required or pinned or self._wants_whole_state(snapshot.step)
        team, token = self.team, secrets.token_hex(4)
        if team:
            whole, token = announce(team.group, [whole, token])
        label = Label(
            step=snapshot.step,
            time=self._clock(),
            contents="state" if whole else "weights",
            score=float(score) if score is not None and math.isfinite(score) else None,
            objective=self._objective,
            pinned=pinned,
        )
        tensors, tied = _selected(snapshot, whole)
        draft = Draft(label, json.loads(strict_json(snapshot.progress)), {}, tied)
        if team:
            tensors, slices = team.share(tensors)
            draft = replace(draft, share=Share(token, team.group.rank, slices))
        waits = required or self._spec.background == "none"
        in_place = waits or (lent and self._spec.background == "thread")
        try:
            draft = replace(draft, arrays=self._view(tensors) if in_place else self._stage(tensors))
        except _SAVE_ERRORS as error:
            failure = self._conclude(draft, _failure(error), team, began, None, required)
        else:
            if not waits:
                self._under_way, stall = label, time.perf_counter() - began
                self._pending = self._thread.submit(self._write_behind, draft, team, began, stall)
                return
            receipt = _attempt(lambda: self._writer.write(draft))
            failure = self._conclude(draft, receipt, team, began, None, required)
        if required and (failure := announce(team.group, failure) if team else failure):
            raise RunError(failure)

    def wait(self) -> None:
        """Return once the save under way is durable or has failed."""
        if self._pending:
            pending, self._pending = self._pending, None
            pending.result()

    def close(self) -> None:
        """Wait for the last save and for the mirror, and free everything."""
        try:
            self.wait()
            self._writer.prune()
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
            return self._store.checkpoint_dir.manifest(step).resumable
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

    def _write_behind(self, draft: Draft, team: Team | None, began: float, stall: float) -> None:
        try:
            receipt = _attempt(lambda: (self._process or self._writer).write(draft))
            self._conclude(draft, receipt, team, began, stall, required=False)
        except GroupBrokenError:
            self._store.emit("checkpoint_abandoned", step=draft.label.step)
        finally:
            self._under_way = None

    def _conclude(
        self,
        draft: Draft,
        own: Receipt,
        team: Team | None,
        began: float,
        stall: float | None,
        required: bool,
    ) -> str | None:
        """Why the save failed, if it did. Of a team, only the leader learns that."""
        receipt = own
        if team and draft.share:
            mail, token = team.mail, draft.share.token
            if not team.group.leads:
                mail.post(token, own.model_dump())
                return None

            def receipts() -> list[Receipt]:
                return [own, *map(Receipt.model_validate, mail.collect(token))]

            receipt = _attempt(lambda: self._writer.commit(draft, receipts))
        if receipt.failure:
            return self._failed(draft.label, receipt.failure, required)
        if required:
            self._writer.prune()
        stall = time.perf_counter() - began if stall is None else stall
        self._saved(draft.label, receipt.written, began, stall)
        return None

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

    def _failed(self, label: Label, reason: str, required: bool) -> str:
        message = (
            f"Step {label.step} could not be saved in {self._store.checkpoint_dir.path}: {reason}. "
            "The earlier checkpoints are kept."
        )
        warning = {}
        if not required and time.monotonic() - self._warned_at >= _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            warning["message"] = f"{message} Training goes on, and the next save will try again."
        self._store.emit("checkpoint_failed", step=label.step, reason=reason, **warning)
        return message


def _attempt(write: Callable[[], Receipt]) -> Receipt:
    try:
        return write()
    except _SAVE_ERRORS as error:
        return _failure(error)


def _failure(error: BaseException) -> Receipt:
    return Receipt(failure=str(error).rstrip(".") or "out of memory")


def _selected(snapshot: Snapshot, whole: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors = snapshot.tensors
    return untie(
        {n: t for n, t in tensors.items() if whole or n.startswith((MODEL, BEST, AVERAGE))}
    )
