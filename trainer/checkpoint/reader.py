"""Reading one checkpoint directory, or any part of it. Nothing is used before it is verified."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from torch import Tensor

from trainer.checkpoint.format import encryption
from trainer.checkpoint.format.damage import Damaged, open_stored
from trainer.checkpoint.format.encryption import Key
from trainer.checkpoint.format.manifest import (
    PATCH_ROWS,
    Manifest,
    Piece,
    check_hash,
    check_size,
    read_manifest,
    verify_file,
)
from trainer.checkpoint.format.regions import Slice, meet, parse_region, whole
from trainer.checkpoint.format.streaming import (
    ReadTarget,
    Routes,
    SafetensorsHeader,
    Stream,
    TensorMeta,
    new_target,
)
from trainer.checkpoint.format.tensors import DTYPES
from trainer.errors import RunError
from trainer.layout.placement import Region, shape_of
from trainer.state import Snapshot


def read_checkpoint(
    directory: Path, key: Key | None = None, prefix: str = ""
) -> tuple[Snapshot, Manifest]:
    """Verify and load the tensors whose names start with `prefix`.

    Raises `Damaged` or `NewerFormat`, both a `RunError`, or `InputError` for the key.
    """
    manifest = read_manifest(directory)
    return load(directory, manifest, key, prefix), manifest


def load(
    directory: Path,
    manifest: Manifest,
    key: Key | None,
    prefix: str = "",
    slices: Mapping[str, Slice] | None = None,
    skipped: Container[str] = (),
) -> Snapshot:
    """Load the tensors under `prefix` that are not `skipped`, or only `slices` of them.

    The names of `slices` lack the prefix.
    """
    reader = Reader(directory, manifest, key)
    if slices is None:
        names = [name for name in [*manifest.tensors, *manifest.tied] if name.startswith(prefix)]
        shapes = {name: reader.meta(name).shape for name in names if name not in skipped}
        wanted = {name: Slice(shape, whole(shape)) for name, shape in shapes.items()}
    else:
        wanted = {prefix + name: part for name, part in slices.items()}
    targets: dict[str, ReadTarget] = {}
    for name, part in wanted.items():
        if (owner := manifest.owner(name)) not in targets:
            meta = reader.meta(name) if owner in manifest.tensors else None
            if meta and meta.shape == part.shape:
                reader.locate(owner, part.region)  # it is really there, before room is made for it
            targets[owner] = new_target(name, meta, part)
    reader.fill(targets)
    tensors = {name: targets[manifest.owner(name)].tensor for name in wanted}
    return Snapshot(manifest.step, tensors, manifest.progress)


class Reader:
    """Reads tensors of one checkpoint, opening only the files that hold what is asked for."""

    def __init__(self, directory: Path, manifest: Manifest, key: Key | None) -> None:
        self._directory = directory
        self._manifest = manifest
        self._key = None
        if manifest.key_id:
            self._key = encryption.matching_key(key, manifest.key_id, directory)
        self._headers: dict[str, SafetensorsHeader] = {}

    def meta(self, name: str) -> TensorMeta:
        stored = self._manifest.tensors[self._manifest.owner(name)]
        if stored.dtype not in DTYPES:
            raise _misfit(name)
        return TensorMeta(DTYPES[stored.dtype], tuple(stored.shape))

    def locate(self, name: str, region: Region | None = None) -> dict[Piece, Region]:
        """Find the pieces of a tensor that overlap `region`, each with its own region."""
        meta, pieces = self.meta(name), self._manifest.tensors[name].pieces
        if self._manifest.sliced:
            found = {piece: parse_region(piece.region or "", meta.shape) for piece in pieces}
            found = {p: part for p, part in found.items() if region is None or meet(part, region)}
        elif len(pieces) == 1:
            found = {pieces[0]: whole(meta.shape)}
        else:
            found, top = {}, 0
            for piece in pieces:
                height = math.prod(self._stored_meta(piece).shape[:1])
                found[piece] = ((range(top, top + height),), *whole(meta.shape[1:]))
                top += height
            if (top,) != meta.shape[:1]:
                raise _misfit(name)
        for piece, part in found.items():
            if self._stored_meta(piece) != TensorMeta(meta.dtype, shape_of(part)):
                self._verify_file(piece.file)
                raise _misfit(name)
        return found

    def fill(self, targets: Mapping[str, ReadTarget]) -> None:
        """Read into the targets and verify the files. If this raises, they hold garbage."""
        routes: dict[str, dict[str, list[tuple[Region, ReadTarget]]]] = defaultdict(dict)
        for name, target in targets.items():
            for piece, region in self.locate(self._manifest.owner(name), target.region).items():
                if meet(region, target.region):
                    routes[piece.file].setdefault(piece.key, []).append((region, target))
        for file, wanted in routes.items():
            self._read(file, wanted)
        for name, target in targets.items():
            stored = self._manifest.tensors[self._manifest.owner(name)]
            for patch in stored.patches:
                if not self._manifest.sliced or meet(
                    parse_region(patch.region or "", stored.shape), target.region
                ):
                    target.take_rows(*self._read_patch(name, patch))

    def read_into(
        self, tensors: Mapping[str, Tensor], slices: Mapping[str, Slice] | None = None
    ) -> None:
        """Fill live tensors, which are whole or the given `slices`. They must fit exactly."""
        slices = slices or {n: Slice(tuple(t.shape), whole(t.shape)) for n, t in tensors.items()}
        for name, tensor in tensors.items():
            stored = self._manifest.owner(name) in self._manifest.tensors
            if not stored or self.meta(name) != TensorMeta(tensor.dtype, slices[name].shape):
                raise RunError(
                    f"The state of step {self._manifest.step} does not fit this run: it has no "
                    f"{name} of shape {list(slices[name].shape)} and type {tensor.dtype}."
                )
        self.fill({name: ReadTarget(slices[name].region, t) for name, t in tensors.items()})

    def verify(self) -> None:
        """Check every file and tensor, keeping none in memory."""
        unread = dict.fromkeys(self._manifest.files)
        for name, stored in self._manifest.tensors.items():
            self.locate(name)
            for patch in stored.patches:
                self._read_patch(name, patch)
                unread.pop(patch.file, None)
        for file in unread:
            self._read(file, {})

    def _read_patch(self, name: str, patch: Piece) -> tuple[Tensor, Tensor]:
        """The numbers of the rows that a patch replaces, and their values."""
        whole_meta = self.meta(name)
        pieces = patch.model_copy(update={"key": PATCH_ROWS}), patch
        metas = {piece.key: self._stored_meta(piece) for piece in pieces}
        targets = {
            key: new_target(name, meta, Slice(meta.shape, whole(meta.shape)))
            for key, meta in metas.items()
        }
        self._read(patch.file, {key: [(t.region, t)] for key, t in targets.items()})
        rows, values = (targets[piece.key].tensor for piece in pieces)
        fitting = TensorMeta(whole_meta.dtype, (rows.numel(), *whole_meta.shape[1:]))
        if metas[PATCH_ROWS] != TensorMeta(DTYPES["I64"], (rows.numel(),)) or not whole_meta.shape:
            raise _misfit(name)
        if metas[patch.key] != fitting or ((rows < 0) | (rows >= whole_meta.shape[0])).any():
            raise _misfit(name)
        return rows, values

    def _stored_meta(self, piece: Piece) -> TensorMeta:
        if piece.file not in self._headers:
            with self._open(piece.file) as (stream, _):
                self._headers[piece.file] = header = stream.header()
                stored = sum(meta.nbytes for meta in header.metas.values())
                if stored > self._manifest.files[piece.file].size:
                    raise Damaged(f"{piece.file} is smaller than its tensors")
        if (meta := self._headers[piece.file].metas.get(piece.key)) is None:
            self._verify_file(piece.file)
            raise Damaged(f"{piece.file} lacks the tensor {piece.key[:100]!r}")
        return meta

    def _read(self, file: str, routes: Routes) -> None:
        with self._open(file) as (stream, source):
            header = stream.header()
            if header != self._headers[file]:
                raise Damaged(f"{file} changed while it was read")
            stream.deliver(header, routes)
        check_hash(file, source.digest.hexdigest(), self._manifest.files[file])

    @contextmanager
    def _open(self, name: str) -> Iterator[tuple[Stream, "_HashingReader"]]:
        try:
            with open_stored(self._manifest.path_of(self._directory, name)) as file:
                check_size(name, file, self._manifest.files[name])
                source = _HashingReader(file)
                chunks = iter(partial(source.read, 2**18), b"")
                if self._key:
                    chunks = encryption.decrypt(source, self._key, name)
                yield Stream(chunks, name), source
        except Damaged:
            self._verify_file(name)
            raise

    def _verify_file(self, name: str) -> None:
        """Check a file's hash: whatever else is wrong, a changed byte is the cause to name."""
        verify_file(self._manifest.path_of(self._directory, name), self._manifest.files[name])


class _HashingReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.digest = hashlib.sha256()

    def read(self, count: int, /) -> bytes:
        self.digest.update(chunk := self._file.read(count))
        return chunk


def _misfit(name: str) -> Damaged:
    return Damaged(f"the tensor {name[:100]!r} does not have the type and shape in the manifest")
