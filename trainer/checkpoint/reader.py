"""Reading one checkpoint directory. Nothing is used before its hash is checked."""

import hashlib
import io
from pathlib import Path

import torch
from torch import Tensor

from trainer.checkpoint import encryption
from trainer.checkpoint.damage import Damaged, open_stored
from trainer.checkpoint.encryption import Key
from trainer.checkpoint.manifest import (
    Manifest,
    StoredTensor,
    check_hash,
    check_size,
    read_manifest,
)
from trainer.checkpoint.tensors import DTYPES, decode
from trainer.state import Snapshot


def read_checkpoint(
    directory: Path, key: Key | None = None, prefix: str = ""
) -> tuple[Snapshot, Manifest]:
    """Verify and load the tensors whose names start with `prefix`.

    Raises `Damaged` or `NewerFormat`, both a `RunError`, or `InputError` for the key.
    """
    manifest = read_manifest(directory)
    return load(directory, manifest, key, prefix), manifest


def load(directory: Path, manifest: Manifest, key: Key | None, prefix: str = "") -> Snapshot:
    key = encryption.matching_key(key, manifest.key_id, directory) if manifest.key_id else None
    owners = {name: name for name in manifest.tensors} | manifest.tied
    wanted = {name: owner for name, owner in owners.items() if name.startswith(prefix)}
    files: dict[str, dict[str, Tensor]] = {}
    loaded: dict[str, Tensor] = {}
    for owner in dict.fromkeys(wanted.values()):
        stored, pieces = manifest.tensors[owner], []
        for piece in stored.pieces:
            if piece.file not in files:
                content = _read_file(directory / piece.file, manifest, key)
                files[piece.file] = decode(content, piece.file)
                del content
            if piece.key not in files[piece.file]:
                raise Damaged(f"{piece.file} lacks the tensor {piece.key!r}")
            pieces.append(files[piece.file].pop(piece.key))
        loaded[owner] = _join(owner, stored, pieces)
    tensors = {name: loaded[owner] for name, owner in wanted.items()}
    return Snapshot(manifest.step, tensors, manifest.progress)


def _read_file(path: Path, manifest: Manifest, key: Key | None) -> bytes:
    stored = manifest.files[path.name]
    with open_stored(path) as file:
        check_size(path.name, file, stored)
        content = file.read(stored.size)
    check_hash(path.name, hashlib.sha256(content).hexdigest(), stored)
    if key is None:
        return content
    plain = io.BytesIO()
    plain.writelines(encryption.decrypt(io.BytesIO(content), key, path.name))
    return plain.getvalue()


def _join(name: str, stored: StoredTensor, pieces: list[Tensor]) -> Tensor:
    dtype, shape = DTYPES.get(stored.dtype), tuple(stored.shape)
    if len(pieces) == 1:
        if (pieces[0].dtype, pieces[0].shape) == (dtype, shape):
            return pieces[0]
    elif (
        all(p.dtype == dtype and p.ndim and p.shape[1:] == shape[1:] for p in pieces)
        and (sum(p.shape[0] for p in pieces),) == shape[:1]
    ):
        return torch.cat(pieces)
    raise Damaged(f"the tensor {name!r} does not have the type and shape in the manifest")
