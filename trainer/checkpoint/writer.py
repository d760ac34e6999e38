"""Writing one checkpoint durably, and pruning after it."""

import hashlib
import os
import secrets
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from trainer.checkpoint import encryption, retention
from trainer.checkpoint import manifest as manifests
from trainer.checkpoint.arrays import Array, encode
from trainer.checkpoint.damage import Damaged
from trainer.checkpoint.encryption import Bytes, Key
from trainer.checkpoint.manifest import Label, Manifest, Piece, StoredFile, StoredTensor
from trainer.checkpoint.packing import pack
from trainer.checkpoint.shelf import Shelf
from trainer.errors import RunError
from trainer.spec.checkpoint import CheckpointSpec


class Emit(Protocol):
    """Logs an event, from any thread. The user is shown the field `message`, if there is one."""

    def __call__(self, event: str, /, **fields: Any) -> None: ...


@dataclass(frozen=True)
class Draft:
    """A checkpoint that is yet to be written."""

    label: Label
    progress: dict[str, Any]
    arrays: Mapping[str, Array]
    tied: dict[str, str]


class Writer:
    def __init__(self, shelf: Shelf, spec: CheckpointSpec, key: Key | None, emit: Emit) -> None:
        self.shelf = shelf
        self.spec = spec
        self.key = key
        self.emit = emit

    def write(self, draft: Draft) -> int:
        """Store `draft`, and return the bytes written. An error leaves the others untouched."""
        self.shelf.sweep()
        label = self._merged(draft.label)
        with self.shelf.staging(label.step) as staged:
            files = _Files(staged, self.key, self._reusable() if self.spec.deduplicate else None)
            manifest = Manifest(
                **label.model_dump(),
                key_id=self.key.id if self.key else None,
                metadata=self.spec.metadata,
                progress=draft.progress,
                tensors=self._write_tensors(draft.arrays, files),
                files=files.stored,
                tied=draft.tied,
            )
            last = write_synced(staged / manifests.NAME, [manifest.encode()])
            self.shelf.commit(staged, manifest)
        self._prune(label.step)
        return files.written + last.size

    def _write_tensors(
        self, arrays: Mapping[str, Array], files: "_Files"
    ) -> dict[str, StoredTensor]:
        pieces: dict[str, list[Piece]] = defaultdict(list)
        for stem, entries in pack(arrays, self.spec.deduplicate).items():
            file = files.add(stem, encode({entry.key: entry.array for entry in entries}))
            for entry in entries:
                pieces[entry.tensor].append(Piece(file=file, key=entry.key))
        return {
            name: StoredTensor(dtype=array.dtype, shape=list(array.shape), pieces=pieces[name])
            for name, array in arrays.items()
        }

    def _merged(self, label: Label) -> Label:
        """A step that is saved again keeps its claims to be retained."""
        if not self.shelf.directory(label.step).exists():
            return label
        try:
            before = self.shelf.manifest(label.step)
        except Damaged as damage:
            set_aside(self.shelf, label.step, damage, self.emit)
            return label
        score = before.score if label.score is None else label.score
        return label.model_copy(update={"score": score, "pinned": label.pinned or before.pinned})

    def _reusable(self) -> dict[str, tuple[Path, StoredFile]]:
        """By fingerprint, the files of the last checkpoint and of the last with a whole state."""
        labels = self.shelf.labels()
        whole = [step for step, label in labels.items() if label.resumable]
        found = {}
        for step in sorted({*whole[-1:], *list(labels)[-1:]}):
            for name, stored in self.shelf.manifest(step).files.items():
                if stored.fingerprint:
                    found[stored.fingerprint] = (self.shelf.directory(step) / name, stored)
        return found

    def _prune(self, saved: int) -> None:
        try:
            for step in retention.expired(self.shelf.labels(), self.spec, saved):
                self.shelf.remove(step)
        except (OSError, RunError) as error:
            self.emit("prune_failed", message=f"An old checkpoint could not be removed: {error}")


class _Files:
    """The tensor files of one checkpoint. One that exists already is hard-linked, not written.

    So every checkpoint directory is complete in itself, and removing one breaks no other.
    """

    def __init__(
        self, directory: Path, key: Key | None, reusable: dict[str, tuple[Path, StoredFile]] | None
    ) -> None:
        self.directory = directory
        self.key = key
        self.reusable = reusable
        self.suffix = f".{secrets.token_hex(4)}.safetensors{encryption.SUFFIX if key else ''}"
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


def set_aside(shelf: Shelf, step: int, damage: Damaged, emit: Emit) -> None:
    aside = shelf.set_aside(step)
    emit(
        "checkpoint_damaged",
        step=step,
        message=f"The checkpoint of step {step} is damaged: {damage}. It was set aside as {aside}.",
    )
