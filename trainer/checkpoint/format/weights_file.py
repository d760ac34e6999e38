"""A safetensors file that records its own hash and ties, such as a run's result."""

import hashlib
import json
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import safetensors
import torch
from torch import Tensor

from trainer.checkpoint.format import encryption
from trainer.checkpoint.format.arrays import Outline, encode_header, in_order
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.encryption import Bytes, Key
from trainer.checkpoint.format.regions import Slice, whole
from trainer.checkpoint.format.streaming import ReadTarget, Stream, new_target
from trainer.checkpoint.format.tensors import DTYPES, dtype_name, to_array, untie
from trainer.errors import refuse

_TIED = "train.tied"
SHA256 = "train.sha256"
UNHASHED = "0" * 64


def decode(content: bytes, name: str) -> dict[str, Tensor]:
    """Decode the tensors of a safetensors file, exactly as stored."""
    try:
        return {
            key: _tensor(view["data"], DTYPES[view["dtype"]], view["shape"])
            for key, view in safetensors.deserialize(content)  # type: ignore[no-untyped-call]
        }
    except KeyError as error:
        raise Damaged(f"{name} holds a tensor of the unsupported type {error}") from None
    except (safetensors.SafetensorError, RuntimeError, TypeError) as error:
        raise Damaged(f"{name} is not a valid safetensors file ({error})") from None


def _tensor(data: bytearray, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(data, dtype=dtype).reshape(shape)


@dataclass(frozen=True)
class WholeWeights:
    """Weights to be stored, which are fetched one at a time so that one need fit in memory."""

    outline: Outline
    tied: Mapping[str, str]
    fetch: Callable[[str], Tensor]

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "WholeWeights":
        distinct, tied = untie(tensors)
        outline = {n: (dtype_name(t.dtype), tuple(t.shape), t.nbytes) for n, t in distinct.items()}
        return WholeWeights(outline, tied, distinct.__getitem__)

    def header(self, metadata: Mapping[str, str]) -> bytes:
        """Encode the header, with the ties and the file's hash. It fetches every tensor."""
        tied = json.dumps(dict(sorted(self.tied.items())))
        noted = {**metadata, _TIED: tied} if self.tied else dict(metadata)
        digest = hashlib.sha256()
        for part in self.parts(encode_header(self.outline, {**noted, SHA256: UNHASHED})):
            digest.update(part)
        return encode_header(self.outline, {**noted, SHA256: digest.hexdigest()})

    def parts(self, header: bytes) -> Iterator[Bytes]:
        """Yield the bytes of the file. It fetches every tensor."""
        yield header
        for name in in_order(self.outline):
            yield to_array(self.fetch(name)).data


def encode_weights(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Bytes]:
    """Encode a whole file as parts, without copying tensors that are on the CPU."""
    weights = WholeWeights.of(tensors)
    return list(weights.parts(weights.header(metadata)))


def is_safetensors(head: bytes) -> bool:
    """Whether a file that starts so is a plain safetensors file."""
    return head[4:9] == b"\0\0\0\0{"


def is_encrypted(file: BinaryIO) -> bool:
    start = file.read(len(encryption.MAGIC))
    file.seek(0)
    return start[:-1] == encryption.MAGIC[:-1]


def pop_ties(metadata: dict[str, str], stored: Container[str], path: Path) -> dict[str, str]:
    """Take the map of tied names out of a file's metadata, and check it."""
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        tied: dict[str, str] = json.loads(metadata.pop(_TIED, "{}"))
        if all(owner in stored for owner in tied.values()):
            return tied
    raise Damaged(f"{path} has an invalid list of tied weights")


def read_safetensors(
    path: Path, key: Key | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read the tensors and metadata of any safetensors file, plain or encrypted by us.

    A file from `encode_weights` is verified, and its tied weights come back as one tensor.
    """
    try:
        with path.open("rb") as file:
            encrypted = is_encrypted(file)
            content = (
                b"".join(encryption.decrypt(file, key, str(path))) if encrypted else file.read()
            )
    except OSError as error:
        raise refuse(str(path), f"It cannot be read: {error.strerror}.") from None
    tensors = decode(content, str(path))
    header = content[: 8 + int.from_bytes(content[:8], "little")]
    metadata: dict[str, str] = json.loads(header[8:]).get("__metadata__") or {}
    if recorded := metadata.pop(SHA256, None):
        digest = hashlib.sha256(header.replace(recorded.encode(), UNHASHED.encode()))
        digest.update(memoryview(content)[len(header) :])
        if digest.hexdigest() != recorded:
            raise Damaged(f"{path} does not match its hash")
    tied = pop_ties(metadata, tensors, path)
    return tensors | {name: tensors[owner] for name, owner in tied.items()}, metadata


def read_slices(
    path: Path, key: Key | None, slices: Mapping[str, Slice]
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read like `read_safetensors`, with only the given slices ever in memory."""
    try:
        header = Stream(_plain(path, key), str(path)).header()
        metadata = dict(header.metadata)
        recorded = metadata.pop(SHA256, None)
        tied = pop_ties(metadata, header.metas, path)
        targets: dict[str, ReadTarget] = {}
        for name, part in slices.items():
            if (owner := tied.get(name, name)) not in targets:
                targets[owner] = new_target(name, header.metas.get(owner), part)

        digest = hashlib.sha256(header.raw.replace((recorded or "").encode(), UNHASHED.encode(), 1))

        def hashed() -> Iterator[bytes]:
            unseen = len(header.raw)
            for chunk in _plain(path, key):
                digest.update(chunk[unseen:])
                unseen = max(unseen - len(chunk), 0)
                yield chunk

        stream = Stream(hashed(), str(path))
        if stream.header() != header:
            raise Damaged(f"{path} changed while it was read")
        stream.deliver(header, {n: [(whole(header.metas[n].shape), t)] for n, t in targets.items()})
    except OSError as error:
        raise refuse(str(path), f"It cannot be read: {error.strerror}.") from None
    if recorded and digest.hexdigest() != recorded:
        raise Damaged(f"{path} does not match its hash")
    return {name: targets[tied.get(name, name)].tensor for name in slices}, metadata


def _plain(path: Path, key: Key | None) -> Iterator[bytes]:
    with path.open("rb") as file:
        if is_encrypted(file):
            yield from encryption.decrypt(file, key, str(path))
        else:
            yield from iter(partial(file.read, 2**18), b"")
