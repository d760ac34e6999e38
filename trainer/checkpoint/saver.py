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
from trainer.checkpoint.format.manifest import CheckpointInfo, FrozenIndex
from trainer.checkpoint.format.tensors import to_array, untie
from trainer.checkpoint.mirror import BackgroundUploader
from trainer.checkpoint.patches import STAMPS
from trainer.checkpoint.retention import best_steps, scores_by
from trainer.checkpoint.sharded import ShardGroup, rows_in
from trainer.checkpoint.staging import StagingBuffer
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.writer import SaveRequest, Shard, Writer, WriteResult
from trainer.checkpoint.writer_process import WriterProcess
from trainer.distributed.collectives import broadcast_json
from trainer.distributed.group import GroupBrokenError
from trainer.errors import RunError
from trainer.rundir.files import strict_json
from trainer.state import AVERAGE, BEST, MODEL, Snapshot

_SAVE_ERRORS = (OSError, RunError, MemoryError)
_QUIET_SECONDS = 60
"""Failures in a row are all logged, but shown no more often than this."""


class Saver:
    """Saves states, in the background if asked. It is used from one thread.

    One save is under way at a time, so memory is bounded by one copy.
    """

    def __init__(
        self,
        store: CheckpointStore,
        clock: Callable[[], float] = time.time,
        objective: str | None = None,
    ) -> None:
        """`objective` is what the scores of its saves measure."""
        self.shards: ShardGroup | None = None
        """With one, `save` is a collective, and each rank writes its shard."""
        self._store = store
        self._spec = store.spec
        self._clock = clock
        self._objective = objective
        self._writer = Writer(store.checkpoint_dir, store.spec, store.key, store.emit)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._pending: Future[Any] | None = None
        self._under_way: CheckpointInfo | None = None
        self._warned_at = -math.inf
        self._staging: StagingBuffer | None = None
        self._process: WriterProcess | None = None
        self._uploader = (
            BackgroundUploader(store.run, store.spec, store.emit) if store.spec.mirror else None
        )

    def reserve(self, snapshot: Snapshot) -> None:
        """Ready the buffer in the background, so that the first save is as quick as the rest."""
        if self._spec.background == "none":
            return
        self.wait()
        tensors, _ = _selected(snapshot, whole=not self._spec.weights_only)
        stamps = _stamps(snapshot, tensors, self.shards)
        tensors = (self.shards.own_part(tensors)[0] if self.shards else tensors) | stamps
        # The first save tries again, and reports it.
        with suppress(*_SAVE_ERRORS):
            self._pending = self._thread.submit(self._staging_for(tensors).touch)

    def would_be_best(self, score: float) -> bool:
        """Whether a checkpoint with this score would be one of the `checkpoint.best`."""
        if not self._spec.best or not math.isfinite(score):
            return False
        # Read first: by the time the directory is listed, this save may have ended.
        under_way = self._under_way
        scores = scores_by(self._objective, self._store.checkpoint_dir.infos().values())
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
        frozen: FrozenIndex | None = None,
    ) -> None:
        """Store `snapshot`, whose tensors may change once this returns, unless they are `lent`.

        A higher `score` is better. A `required` save holds the whole state and is durable on
        return, or raises `RunError`; any other failure is a warning. A `pinned` one always stays.
        """
        began = time.perf_counter()
        self.wait()
        whole = required or pinned or self._wants_whole_state(snapshot.step)
        shards, token = self.shards, secrets.token_hex(4)
        if shards:
            whole, token = broadcast_json(shards.group, [whole, token])
        info = CheckpointInfo(
            step=snapshot.step,
            time=self._clock(),
            contents="state" if whole else "weights",
            score=float(score) if score is not None and math.isfinite(score) else None,
            objective=self._objective,
            pinned=pinned,
        )
        tensors, tied = _selected(snapshot, whole)
        progress = json.loads(strict_json(snapshot.progress))
        request = SaveRequest(info, progress, {}, tied, frozen=frozen, required=required)
        stamps = _stamps(snapshot, tensors, shards)
        if shards:
            tensors, slices = shards.own_part(tensors)
            request = replace(request, shard=Shard(token, shards.group.rank, slices))
        tensors |= stamps
        waits = required or self._spec.background == "none"
        in_place = waits or (lent and self._spec.background == "thread")
        try:
            request = replace(
                request, arrays=self._view(tensors) if in_place else self._stage(tensors)
            )
        except _SAVE_ERRORS as error:
            failure = self._conclude(request, _failure(error), shards, began, None, required)
        else:
            if not waits:
                self._under_way, stall = info, time.perf_counter() - began
                self._pending = self._thread.submit(
                    self._write_behind, request, shards, began, stall
                )
                return
            result = _attempt(lambda: self._writer.write(request))
            failure = self._conclude(request, result, shards, began, None, required)
        if required and (failure := broadcast_json(shards.group, failure) if shards else failure):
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
            if self._uploader:
                self._uploader.close()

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

    def _staging_for(self, tensors: Mapping[str, Tensor]) -> StagingBuffer:
        if self._staging is None or not self._staging.fits(tensors):
            self._release()
            self._staging = staging = StagingBuffer(
                tensors, shared=self._spec.background == "process"
            )
            if staging.descriptor is not None:
                self._process = WriterProcess(self._writer, staging.descriptor, staging.offsets)
        return self._staging

    def _release(self) -> None:
        if self._process:
            self._process.close()
        if self._staging:
            self._staging.release()
        self._process = self._staging = None

    def _write_behind(
        self, request: SaveRequest, shards: ShardGroup | None, began: float, stall: float
    ) -> None:
        try:
            result = _attempt(lambda: (self._process or self._writer).write(request))
            self._conclude(request, result, shards, began, stall, required=False)
        except GroupBrokenError:
            self._store.emit("checkpoint_abandoned", step=request.info.step)
        finally:
            self._under_way = None

    def _conclude(
        self,
        request: SaveRequest,
        own: WriteResult,
        shards: ShardGroup | None,
        began: float,
        stall: float | None,
        required: bool,
    ) -> str | None:
        """Commit a sharded save, and log the outcome. Returns the failure, on the leader alone."""
        result = own
        if shards and request.shard:
            channel, token = shards.channel, request.shard.token
            if not shards.group.is_leader:
                channel.post(token, own.model_dump())
                return None

            def results() -> list[WriteResult]:
                return [own, *map(WriteResult.model_validate, channel.collect(token))]

            result = _attempt(lambda: self._writer.commit(request, results))
        if result.failure:
            return self.report_failure(request.info.step, result.failure, required)
        if required:
            self._writer.prune()
        stall = time.perf_counter() - began if stall is None else stall
        self._saved(request.info, result.written, began, stall)
        return None

    def _saved(self, info: CheckpointInfo, written: int, began: float, stall: float) -> None:
        self._warned_at = -math.inf
        self._store.emit(
            "checkpoint_saved",
            step=info.step,
            stall_seconds=stall,
            seconds=time.perf_counter() - began,
            bytes_written=written,
            contents=info.contents,
        )
        if self._uploader:
            self._uploader.notify()

    def report_failure(self, step: int, reason: str, required: bool) -> str:
        """Log that a save has failed, and return the message for the user."""
        message = (
            f"Step {step} could not be saved in {self._store.checkpoint_dir.path}: {reason}. "
            "The earlier checkpoints are kept."
        )
        warning = {}
        if not required and time.monotonic() - self._warned_at >= _QUIET_SECONDS:
            self._warned_at = time.monotonic()
            warning["message"] = f"{message} Training goes on, and the next save will try again."
        self._store.emit("checkpoint_failed", step=step, reason=reason, **warning)
        return message


def _attempt(write: Callable[[], WriteResult]) -> WriteResult:
    try:
        return write()
    except _SAVE_ERRORS as error:
        return _failure(error)


def _failure(error: BaseException) -> WriteResult:
    return WriteResult(failure=str(error).rstrip(".") or "out of memory")


def _stamps(
    snapshot: Snapshot, tensors: Mapping[str, Tensor], shards: ShardGroup | None
) -> dict[str, Tensor]:
    """The stamps of the rows that this rank stores, for tensors that change by rows."""
    changes = {name: each for name, each in snapshot.changes.items() if name in tensors}
    own = {name: range(len(each.stamps)) for name, each in changes.items()}
    if shards and changes:
        parts = (division.get(shards.group.rank, {}) for _, division in shards.divisions(tensors))
        own = {name: rows for part in parts for name, rows in part.items() if name in changes}
    for each in changes.values():
        each.mark()  # so that later changes get other stamps
    return {
        STAMPS + name: rows_in(changes[name].stamps, rows) for name, rows in own.items() if rows
    }


def _selected(snapshot: Snapshot, whole: bool) -> tuple[dict[str, Tensor], dict[str, str]]:
    tensors = snapshot.tensors
    return untie(
        {n: t for n, t in tensors.items() if whole or n.startswith((MODEL, BEST, AVERAGE))}
    )
