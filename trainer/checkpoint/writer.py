"""Writing one checkpoint durably, and pruning after it."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from pydantic import BaseModel, ConfigDict

from trainer.checkpoint import retention
from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format import encryption
from trainer.checkpoint.format import manifest as manifests
from trainer.checkpoint.format.arrays import Array, encode
from trainer.checkpoint.format.damage import Damaged, open_stored
from trainer.checkpoint.format.encryption import Bytes, Key
from trainer.checkpoint.format.manifest import Label, Manifest, Piece, StoredFile, StoredTensor
from trainer.checkpoint.format.packing import Entry, pack
from trainer.checkpoint.format.regions import Slice, format_region, rows_of
from trainer.errors import RunError
from trainer.rundir.files import sync_directory
from trainer.schema.checkpoint import CheckpointSpec

_KEPT_PER_SAVE = 50
"""Pruning looks at every checkpoint, so it waits one save for each so many that are kept."""


class Emit(Protocol):
    """Logs an event, from any thread. The user is shown the field `message`, if there is one."""

    def __call__(self, event: str, /, **fields: Any) -> None: ...


@dataclass(frozen=True)
class Share:
    """One rank's part in a checkpoint that several write."""

    token: str
    """Eight hex digits that name the save."""
    rank: int
    slices: Mapping[str, Slice]
    """What each of its arrays is a part of."""


@dataclass(frozen=True)
class Draft:
    """A checkpoint, or a share of one, that is yet to be written."""

    label: Label
    progress: dict[str, Any]
    arrays: Mapping[str, Array]
    tied: dict[str, str]
    share: Share | None = None


class Receipt(BaseModel):
    """What came of a draft. That of a share has all that the manifest must say of it."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    written: int = 0
    """Bytes."""
    failure: str | None = None
    files: dict[str, StoredFile] = {}
    tensors: dict[str, StoredTensor] = {}
    tied: dict[str, str] = {}


class Writer:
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

    def write(self, draft: Draft) -> Receipt:
        """Store `draft`; a share still awaits `commit`. An error leaves the others untouched."""
        try:
            return self._write(draft)
        except OSError:
            self.prune()  # the disk may be full of what has expired
            raise

    def prune(self) -> None:
        """Remove what the saves since the last pruning have made expire."""
        if not self._unpruned:
            return
        saved, self._unpruned = self._unpruned[-1], []
        try:
            labels = self.checkpoint_dir.labels()
            expired = retention.expired(labels, self.spec, saved)
            self._kept = len(labels) - len(expired)
            for step in expired:
                self.checkpoint_dir.remove(step)
        except (OSError, RunError) as error:
            self.emit("prune_failed", message=f"An old checkpoint could not be removed: {error}")

    def _write(self, draft: Draft) -> Receipt:
        step, share = draft.label.step, draft.share
        if not self._unpruned and (share is None or share.rank == 0):
            self.checkpoint_dir.sweep(spared=share.token if share else None)
        if share is None:
            with self.checkpoint_dir.staging(step) as staged:
                receipt = self._write_tensors(draft, staged, secrets.token_hex(4))
                return self._publish(draft, staged, receipt)
        if not draft.arrays:
            return Receipt()
        staged = self.checkpoint_dir.open_staging(step, share.token)
        suffix = f"{(int(share.token, 16) + share.rank) % 16**8:08x}"
        receipt = self._write_tensors(draft, staged, suffix)
        sync_directory(staged)
        return receipt

    def commit(self, draft: Draft, receipts: Callable[[], Sequence[Receipt]]) -> Receipt:
        """Make a checkpoint of all the ranks' shares. Unless that succeeds, they are removed."""
        assert draft.share is not None
        with self.checkpoint_dir.staging(draft.label.step, draft.share.token) as staged:
            total = _sum(receipts())
            if total.failure:
                self.prune()
                return total
            for name, stored in total.files.items():
                with open_stored(staged / name) as file:
                    manifests.check_size(name, file, stored)
            return self._publish(draft, staged, total)

    def _publish(self, draft: Draft, staged: Path, receipt: Receipt) -> Receipt:
        manifest = Manifest(
            **self._merged(draft.label).model_dump(),
            layout=manifests.SLICED if draft.share else manifests.WHOLE,
            key_id=self.key.id if self.key else None,
            metadata=self.spec.metadata,
            progress=draft.progress,
            tensors=receipt.tensors,
            files=receipt.files,
            tied=receipt.tied,
        )
        last = write_synced(staged / manifests.NAME, [manifest.encode()])
        self.checkpoint_dir.commit(staged, manifest)
        self._unpruned.append(manifest.step)
        if len(self._unpruned) * _KEPT_PER_SAVE >= self._kept:
            self.prune()
        return Receipt(written=receipt.written + last.size)

    def _write_tensors(self, draft: Draft, staged: Path, suffix: str) -> Receipt:
        reusable = self._reusable() if self.spec.deduplicate else None
        files = _Files(staged, suffix, self.key, reusable)
        slices = draft.share.slices if draft.share else {}
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for stem, entries in pack(draft.arrays, self.spec.deduplicate).items():
            file = files.add(stem, encode({entry.key: entry.array for entry in entries}))
            for entry in entries:
                region = _region(entry, slices[entry.tensor]) if slices else None
                pieces[entry.tensor].append(Piece(file=file, key=entry.key, region=region))
        tensors = {
            name: StoredTensor(
                dtype=array.dtype, shape=list(slices.get(name, array).shape), pieces=pieces[name]
            )
            for name, array in draft.arrays.items()
        }
        return Receipt(written=files.written, files=files.stored, tensors=tensors, tied=draft.tied)

    def _merged(self, label: Label) -> Label:
        """A step that is saved again keeps its claims to be retained."""
        if not self.checkpoint_dir.directory(label.step).exists():
            return label
        try:
            before = self.checkpoint_dir.manifest(label.step)
        except Damaged as damage:
            set_aside(self.checkpoint_dir, label.step, damage, self.emit)
            return label
        scored = before if label.score is None else label
        claims = {"score": scored.score, "objective": scored.objective}
        return label.model_copy(update=claims | {"pinned": label.pinned or before.pinned})

    def _reusable(self) -> dict[str, tuple[Path, StoredFile]]:
        """By fingerprint, the files of the last checkpoint and of the last with a whole state."""
        newest = self.checkpoint_dir.newest_labels()
        last = next(newest, None)
        whole = last if last and last.resumable else next((n for n in newest if n.resumable), None)
        return {
            stored.fingerprint: (self.checkpoint_dir.directory(step) / name, stored)
            for step in sorted({label.step for label in (whole, last) if label})
            for name, stored in self.checkpoint_dir.manifest(step).files.items()
            if stored.fingerprint
        }


def _region(entry: Entry, of: Slice) -> str:
    if not entry.array.shape or not entry.array.data:
        return format_region(of.region)
    return format_region(rows_of(of.region, range(entry.top, entry.top + entry.array.shape[0])))


def _sum(receipts: Sequence[Receipt]) -> Receipt:
    pieces: dict[str, list[Piece]] = defaultdict(list)
    tensors: dict[str, StoredTensor] = {}
    for receipt in receipts:
        tensors |= receipt.tensors
        for name, tensor in receipt.tensors.items():
            pieces[name] += tensor.pieces
    return Receipt(
        written=sum(receipt.written for receipt in receipts),
        failure=next((receipt.failure for receipt in receipts if receipt.failure), None),
        files={name: file for receipt in receipts for name, file in receipt.files.items()},
        tensors={
            name: t.model_copy(update={"pieces": pieces[name]}) for name, t in tensors.items()
        },
        tied={name: owner for receipt in receipts for name, owner in receipt.tied.items()},
    )


class _Files:
    """The tensor files of one checkpoint. One that exists already is hard-linked, not written.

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


def write_synced(path: Path, parts: Iterable[Bytes]) -> StoredFile:
    digest = hashlib.sha256()
    with path.open("xb", buffering=2**18) as file:
        for part in parts:
            digest.update(part)
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
        return StoredFile(size=file.tell(), sha256=digest.hexdigest())


def set_aside(checkpoint_dir: CheckpointDirectory, step: int, damage: Damaged, emit: Emit) -> None:
    aside = checkpoint_dir.set_aside(step)
    emit(
        "checkpoint_damaged",
        step=step,
        message=f"The checkpoint of step {step} is damaged: {damage}. It was set aside as {aside}.",
    )
