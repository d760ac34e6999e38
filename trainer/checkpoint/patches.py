"""Stores a large embedding table as an earlier checkpoint's files, and the rows changed since.

The earlier files are hard-linked, so each checkpoint is complete in itself. They are those of the
checkpoint before the last: no two neighbours share a file, so one damaged file leaves one good.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format.arrays import Array
from trainer.checkpoint.format.manifest import (
    PATCH_ROWS,
    Piece,
    StoredFile,
    StoredTensor,
    verify_file,
)
from trainer.checkpoint.format.regions import Slice, format_region
from trainer.errors import RunError

STAMPS = "stamps/"
"""Before a table's name, an array that is not stored: its `RowChanges.stamps`."""

_MOST_PATCHES = 8
_VERSIONS_KNOWN = 3

WriteFile = Callable[[Mapping[str, Array]], tuple[str, StoredFile]]
"""Writes arrays to a new file of the checkpoint, and returns its name and record."""


@dataclass(frozen=True)
class _Layer:
    """A file with the whole table, or with some rows to put over those before it."""

    piece: Piece
    file: StoredFile
    status: tuple[int, ...]
    """Of the file as it was written."""
    rows: int
    stamp: int
    """Rows with a higher one have changed since."""


@dataclass(frozen=True)
class _Version:
    """A table as one checkpoint holds it."""

    step: int
    layers: tuple[_Layer, ...]


class TableWriter:
    """Writes one table into one checkpoint after another, and remembers what each holds."""

    def __init__(
        self, checkpoint_dir: CheckpointDirectory, key: str, part: Slice | None, shares: bool
    ) -> None:
        """`key` names the table in its files, and `part` is this rank's rows of a sharded one.

        With `shares`, neighbouring checkpoints may share files.
        """
        self._part = part
        self._checkpoint_dir = checkpoint_dir
        self._key = key
        self._shares = shares
        self._versions: list[_Version] = []

    def write(
        self,
        step: int,
        table: Array,
        stamps: Array,
        staged: Path,
        write_file: WriteFile,
        hashed: bool,
    ) -> tuple[StoredTensor, dict[str, StoredFile]]:
        """Put the table into `staged`. Returns its record and its files.

        Earlier files are trusted by their size and time, or if `hashed` by their hash.
        """
        changed_at, part = np.frombuffer(stamps.data, np.int32), self._part
        layers, rows = self._linked(step, changed_at, staged, hashed)
        arrays = {self._key: table}
        if layers:
            values = np.frombuffer(table.data, np.uint8).reshape(len(changed_at), -1)[rows]
            numbers = rows + (part.region[0][0].start if part else 0)
            arrays = {
                PATCH_ROWS: Array("I64", rows.shape, numbers.view(np.uint8).data),
                self._key: replace(
                    table, shape=(len(rows), *table.shape[1:]), data=values.reshape(-1).data
                ),
            }
        if len(rows) or not layers:
            name, file = write_file(arrays)
            region = format_region(part.region) if part else None
            piece = Piece(file=name, key=self._key, region=region)
            status, stamp = _status(staged / name), int(changed_at.max())
            layers = (*layers, _Layer(piece, file, status, len(rows), stamp))
        self._versions = [_Version(step, layers), *self._versions[: _VERSIONS_KNOWN - 1]]
        whole, *patches = (layer.piece for layer in layers)
        shape = list((part or table).shape)
        stored = StoredTensor(dtype=table.dtype, shape=shape, pieces=[whole], patches=patches)
        return stored, {layer.piece.file: layer.file for layer in layers}

    def _linked(
        self, step: int, changed_at: np.ndarray, staged: Path, hashed: bool
    ) -> tuple[tuple[_Layer, ...], np.ndarray]:
        """Link the layers to build on, and return them with the rows that they lack."""
        if parent := self._parent(step):
            source = self._checkpoint_dir.directory(parent.step)
            # Once there are too many patches, one takes the place of all.
            for layers in (parent.layers, parent.layers[:1]):
                rows = np.flatnonzero(changed_at > layers[-1].stamp).astype(np.int64, copy=False)
                patched = len(rows) + sum(layer.rows for layer in layers)
                is_worthwhile = len(layers) <= _MOST_PATCHES and 2 * patched <= len(changed_at)
                if is_worthwhile and _link(layers, source, staged, hashed):
                    return layers, rows
        return (), np.zeros(0, np.int64)

    def _parent(self, step: int) -> _Version | None:
        """The newest version on disk that shares nothing with the checkpoint before `step`."""
        stored = [
            version
            for version in self._versions
            if (
                self._checkpoint_dir.directory(version.step) / version.layers[-1].piece.file
            ).exists()
        ]
        last = next((v.layers[0] for v in stored if v.step != step and not self._shares), None)
        return next((version for version in stored if version.layers[0] is not last), None)


def _link(layers: tuple[_Layer, ...], source: Path, staged: Path, hashed: bool) -> bool:
    """Link all the layers' files, or none: damage must not be handed on, and links may fail."""
    with suppress(OSError, RunError):
        for layer in layers:
            path = source / layer.piece.file
            if _status(path) != layer.status:
                break
            if hashed:
                verify_file(path, layer.file)
            (staged / path.name).hardlink_to(path)
        else:
            return True
    for layer in layers:
        (staged / layer.piece.file).unlink(missing_ok=True)
    return False


def _status(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns
