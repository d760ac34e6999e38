"""Writing one checkpoint durably, and pruning after it."""

import hashlib
import secrets
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict

from trainer.checkpoint import retention
from trainer.checkpoint.directory import CheckpointDirectory, write_synced
from trainer.checkpoint.format import encryption
from trainer.checkpoint.format import manifest as manifests
from trainer.checkpoint.format.arrays import Array, encode
from trainer.checkpoint.format.damage import Damaged, open_stored
from trainer.checkpoint.format.encryption import Bytes, Key
from trainer.checkpoint.format.manifest import (
    CheckpointInfo,
    FrozenIndex,
    Manifest,
    Piece,
    StoredFile,
    StoredTensor,
)
from trainer.checkpoint.format.packing import Entry, pack
from trainer.checkpoint.format.regions import Slice, format_region, rows_of
from trainer.checkpoint.patches import STAMPS, TableWriter
from trainer.errors import RunError
from trainer.rundir.files import sync_directory
from trainer.schema.checkpoint import CheckpointSpec

_KEPT_PER_SAVE = 50
"""Pruning looks at every checkpoint, so it waits one save for each so many that are kept."""


class Emit(Protocol):
    """Logs an event, from any thread. The user is shown the field `message`, if there is one."""

    def __call__(self, event: str, /, **fields: Any) -> None: ...


@dataclass(frozen=True)
class Shard:
    """One rank's part of a checkpoint that several ranks write."""

    token: str
    """Eight hex digits that name the save."""
    rank: int
    slices: Mapping[str, Slice]
    """What each of its arrays is a part of."""


@dataclass(frozen=True)
class SaveRequest:
    """A checkpoint, or a shard of one, that is yet to be written."""

    info: CheckpointInfo
    progress: dict[str, Any]
    arrays: Mapping[str, Array]
    tied: dict[str, str]
    shard: Shard | None = None
    frozen: FrozenIndex | None = None
    """The frozen tensors, which are stored already."""
    required: bool = False


class WriteResult(BaseModel):
    """The outcome of a write. That of a shard has all that the manifest must say of it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    written: int = 0
    """Bytes."""
    failure: str | None = None
    files: dict[str, StoredFile] = {}
    tensors: dict[str, StoredTensor] = {}
    tied: dict[str, str] = {}


class Writer:
    """Writes and prunes checkpoints. It works on bytes, so a process without torch can run it."""

    def __init__(
        self, checkpoint_dir: CheckpointDirectory, spec: CheckpointSpec, key: Key | None, emit: Emit
    ) -> None:
        self.checkpoint_dir = checkpoint_dir
        self.spec = spec
        self.key = key
        self.emit = emit
        self._kept = 0
        self._unpruned: list[int] = []
        """The steps saved since the last pruning."""
        self._tables: dict[tuple[str, Slice | None], TableWriter] = {}

    def write(self, request: SaveRequest) -> WriteResult:
        """Store a checkpoint, or a shard that awaits `commit`. An error harms no other."""
        try:
            return self._write(request)
        except OSError:
            self.prune()  # the disk may be full of what has expired
            raise

    def prune(self) -> None:
        """Remove what the saves since the last pruning have made expire."""
        if not self._unpruned:
            return
        saved, self._unpruned = self._unpruned[-1], []
        try:
            infos = self.checkpoint_dir.infos()
            expired = retention.expired(infos, self.spec, saved)
            self._kept = len(infos) - len(expired)
            for step in expired:
                self.checkpoint_dir.remove(step)
            self.checkpoint_dir.prune_frozen()
        except (OSError, RunError) as error:
            self.emit("prune_failed", message=f"An old checkpoint could not be removed: {error}")

    def _write(self, request: SaveRequest) -> WriteResult:
        step, shard = request.info.step, request.shard
        if not self._unpruned and (shard is None or shard.rank == 0):
            self.checkpoint_dir.sweep(spared=shard.token if shard else None)
        if shard is None:
            with self.checkpoint_dir.staging(step) as staged:
                result = self._write_tensors(request, staged, secrets.token_hex(4))
                return self._publish(request, staged, result)
        if not request.arrays:
            return WriteResult()
        staged = self.checkpoint_dir.open_staging(step, shard.token)
        suffix = f"{(int(shard.token, 16) + shard.rank) % 16**8:08x}"
        result = self._write_tensors(request, staged, suffix)
        sync_directory(staged)
        return result

    def commit(
        self, request: SaveRequest, results: Callable[[], Sequence[WriteResult]]
    ) -> WriteResult:
        """Publish the shards of all ranks as one checkpoint, or remove them if any has failed."""
        assert request.shard is not None
        with self.checkpoint_dir.staging(request.info.step, request.shard.token) as staged:
            total = _sum(results())
            if total.failure:
                self.prune()
                return total
            for name, stored in total.files.items():
                with open_stored(staged / name) as file:
                    manifests.check_size(name, file, stored)
            return self._publish(request, staged, total)

    def _publish(self, request: SaveRequest, staged: Path, result: WriteResult) -> WriteResult:
        frozen = request.frozen or FrozenIndex(files={}, tensors={}, tied={})
        for name in frozen.files:
            self.checkpoint_dir.link_frozen(name, staged)
        patched = any(tensor.patches for tensor in result.tensors.values())
        manifest = Manifest(
            version=3 if patched else 2 if frozen.files else 1,
            **self._merged(request.info).model_dump(),
            layout=manifests.SLICED if request.shard else manifests.WHOLE,
            key_id=self.key.id if self.key else None,
            metadata=self.spec.metadata,
            progress=request.progress,
            tensors=result.tensors | frozen.listed(sliced=request.shard is not None),
            files=result.files | frozen.files,
            tied=result.tied | frozen.tied,
        )
        last = write_synced(staged / manifests.NAME, [manifest.encode()])
        self.checkpoint_dir.commit(staged, manifest)
        self._unpruned.append(manifest.step)
        if len(self._unpruned) * _KEPT_PER_SAVE >= self._kept:
            self.prune()
        return WriteResult(written=result.written + last.size)

    def _write_tensors(self, request: SaveRequest, staged: Path, suffix: str) -> WriteResult:
        reusable = self._reusable() if self.spec.deduplicate else None
        files = _Files(staged, suffix, self.key, reusable)
        slices = request.shard.slices if request.shard else {}
        pieces: dict[str, list[Piece]] = defaultdict(list)
        tables = [name for name in request.arrays if STAMPS + name in request.arrays]
        arrays = {
            name: array
            for name, array in request.arrays.items()
            if name not in tables and not name.startswith(STAMPS)
        }
        for stem, entries in pack(arrays, self.spec.deduplicate).items():
            file = files.add(stem, encode({entry.key: entry.array for entry in entries}))
            for entry in entries:
                region = _region(entry, slices[entry.tensor]) if slices else None
                pieces[entry.tensor].append(Piece(file=file, key=entry.key, region=region))
        tensors = {
            name: StoredTensor(
                dtype=array.dtype, shape=list(slices.get(name, array).shape), pieces=pieces[name]
            )
            for name, array in arrays.items()
        }
        for number, name in enumerate(tables):
            tensors[name] = self._write_table(request, name, f"table-{number}", files)
        return WriteResult(
            written=files.written, files=files.stored, tensors=tensors, tied=request.tied
        )

    def _write_table(
        self, request: SaveRequest, name: str, stem: str, files: "_Files"
    ) -> StoredTensor:
        def write_file(arrays: Mapping[str, Array]) -> tuple[str, StoredFile]:
            file = files.add(stem, encode(arrays))
            return file, files.stored[file]

        part = request.shard.slices[name] if request.shard else None
        if (name, part) not in self._tables:
            shares = self.spec.deduplicate or self.spec.keep == 1
            key = name.partition("/")[2]
            self._tables[name, part] = TableWriter(self.checkpoint_dir, key, part, shares)
        stored, its_files = self._tables[name, part].write(
            request.info.step,
            request.arrays[name],
            request.arrays[STAMPS + name],
            files.directory,
            write_file,
            hashed=request.required,
        )
        files.stored |= its_files
        return stored

    def _merged(self, info: CheckpointInfo) -> CheckpointInfo:
        """Carry over the score and the pin of a step that is saved again."""
        if not self.checkpoint_dir.directory(info.step).exists():
            return info
        try:
            before = self.checkpoint_dir.manifest(info.step)
        except Damaged as damage:
            set_aside(self.checkpoint_dir, info.step, damage, self.emit)
            return info
        scored = before if info.score is None else info
        claims = {"score": scored.score, "objective": scored.objective}
        return info.model_copy(update=claims | {"pinned": info.pinned or before.pinned})

    def _reusable(self) -> dict[str, tuple[Path, StoredFile]]:
        """Index by fingerprint the files of the last checkpoint, and of the last whole state."""
        newest = self.checkpoint_dir.newest_infos()
        last = next(newest, None)
        whole = last if last and last.resumable else next((n for n in newest if n.resumable), None)
        return {
            stored.fingerprint: (self.checkpoint_dir.directory(step) / name, stored)
            for step in sorted({info.step for info in (whole, last) if info})
            for name, stored in self.checkpoint_dir.manifest(step).files.items()
            if stored.fingerprint
        }


def _region(entry: Entry, of: Slice) -> str:
    if not entry.array.shape or not entry.array.data:
        return format_region(of.region)
    return format_region(rows_of(of.region, range(entry.top, entry.top + entry.array.shape[0])))


def _sum(results: Sequence[WriteResult]) -> WriteResult:
    pieces: dict[str, list[Piece]] = defaultdict(list)
    patches: dict[str, list[Piece]] = defaultdict(list)
    tensors: dict[str, StoredTensor] = {}
    for result in results:
        tensors |= result.tensors
        for name, tensor in result.tensors.items():
            pieces[name] += tensor.pieces
            patches[name] += tensor.patches
    return WriteResult(
        written=sum(result.written for result in results),
        failure=next((result.failure for result in results if result.failure), None),
        files={name: file for result in results for name, file in result.files.items()},
        tensors={
            name: t.model_copy(update={"pieces": pieces[name], "patches": patches[name]})
            for name, t in tensors.items()
        },
        tied={name: owner for result in results for name, owner in result.tied.items()},
    )


class _Files:
    """Writes the tensor files of one checkpoint, and hard-links any that exists already.

    So every checkpoint directory is complete in itself, and removing one breaks no other.
    """

    def __init__(
        self,
        directory: Path,
        token: str,
        key: Key | None,
        reusable: dict[str, tuple[Path, StoredFile]] | None,
    ) -> None:
        self.directory = directory
        self.key = key
        self.reusable = reusable
        self.suffix = f".{token}.safetensors{encryption.SUFFIX if key else ''}"
        self.stored: dict[str, StoredFile] = {}
        self.written = 0

    def add(self, stem: str, parts: list[Bytes]) -> str:
        path = self.directory / (stem + self.suffix)
        if self.reusable is None:
            stored = self._write(path, parts)
        else:
            fingerprint = self._fingerprint(parts)
            stored = _link(path, self.reusable.get(fingerprint)) or self._write(path, parts)
            stored = stored.model_copy(update={"fingerprint": fingerprint})
            self.reusable[fingerprint] = (path, stored)
        self.stored[path.name] = stored
        return path.name

    def _write(self, path: Path, parts: list[Bytes]) -> StoredFile:
        stored = write_synced(path, encryption.encrypt(parts, self.key) if self.key else parts)
        self.written += stored.size
        return stored

    def _fingerprint(self, parts: list[Bytes]) -> str:
        if self.key:
            return self.key.fingerprint(parts).hex()
        digest = hashlib.sha256()
        for part in parts:
            digest.update(part)
        return digest.hexdigest()


def _link(path: Path, earlier: tuple[Path, StoredFile] | None) -> StoredFile | None:
    if earlier:
        source, stored = earlier
        # Damage must not be handed on, and not every file system has hard links.
        with suppress(OSError, RunError):
            manifests.verify_file(source, stored)
            path.hardlink_to(source)
            return stored
    return None


def set_aside(checkpoint_dir: CheckpointDirectory, step: int, damage: Damaged, emit: Emit) -> None:
    """Set a damaged checkpoint aside, and log it."""
    aside = checkpoint_dir.set_aside(step)
    emit(
        "checkpoint_damaged",
        step=step,
        message=f"The checkpoint of step {step} is damaged: {damage}. It was set aside as {aside}.",
    )
