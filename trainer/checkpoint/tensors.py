"""Between torch's tensors and stored bytes."""

import hashlib
import json
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import safetensors
import torch
from torch import Tensor

from trainer.checkpoint import encryption
from trainer.checkpoint.arrays import Array, Outline, encode_header, in_order
from trainer.checkpoint.damage import Damaged
from trainer.checkpoint.encryption import Bytes, Key
from trainer.errors import RunError, refuse

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_TIED = "train.tied"
SHA256 = "train.sha256"
UNHASHED = "0" * 64


def untie(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The distinct tensors, and for each other name of one, the name it is stored under."""
    distinct: dict[str, Tensor] = {}
    tied: dict[str, str] = {}
    owners: dict[object, str] = {}
    for name in sorted(tensors):
        tensor = tensors[name]
        view = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        owner = owners.setdefault(view, name) if tensor.numel() else name
        if owner == name:
            distinct[name] = tensor
        else:
            tied[name] = owner
    return distinct, tied


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _NAMES:
        raise RunError(f"A tensor of type {dtype} cannot be stored as safetensors.")
    return _NAMES[dtype]


def to_array(tensor: Tensor) -> Array:
    """The tensor's own memory if it is on the CPU and contiguous, else a copy."""
    flat = tensor.detach().cpu().contiguous().as_strided((tensor.numel(),), (1,))
    return Array(dtype_name(tensor.dtype), tuple(tensor.shape), flat.view(torch.uint8).numpy().data)


def decode(content: bytes, name: str) -> dict[str, Tensor]:
    """The tensors of a safetensors file, exactly as stored."""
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
    """Weights to be stored, of which only one need be in memory at a time."""

    outline: Outline
    tied: Mapping[str, str]
    fetch: Callable[[str], Tensor]

    @staticmethod
    def of(tensors: Mapping[str, Tensor]) -> "WholeWeights":
        distinct, tied = untie(tensors)
        outline = {n: (dtype_name(t.dtype), tuple(t.shape), t.nbytes) for n, t in distinct.items()}
        return WholeWeights(outline, tied, distinct.__getitem__)

    def header(self, metadata: Mapping[str, str]) -> bytes:
        """Of a safetensors file that stands alone: it records its own ties and hash."""
        tied = json.dumps(dict(sorted(self.tied.items())))
        noted = {**metadata, _TIED: tied} if self.tied else dict(metadata)
        digest = hashlib.sha256()
        for part in self.parts(encode_header(self.outline, {**noted, SHA256: UNHASHED})):
            digest.update(part)
        return encode_header(self.outline, {**noted, SHA256: digest.hexdigest()})

    def parts(self, header: bytes) -> Iterator[Bytes]:
        yield header
        for name in in_order(self.outline):
            yield to_array(self.fetch(name)).data


def encode_weights(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> list[Bytes]:
    weights = WholeWeights.of(tensors)
    return list(weights.parts(weights.header(metadata)))


def is_encrypted(file: BinaryIO) -> bool:
    start = file.read(len(encryption.MAGIC))
    file.seek(0)
    return start[:-1] == encryption.MAGIC[:-1]


def pop_ties(metadata: dict[str, str], stored: Container[str], path: Path) -> dict[str, str]:
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        tied: dict[str, str] = json.loads(metadata.pop(_TIED, "{}"))
        if all(owner in stored for owner in tied.values()):
            return tied
    raise Damaged(f"{path} has an invalid list of tied weights")


def read_safetensors(
    path: Path, key: Key | None = None
) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors and metadata of any safetensors file, plain or encrypted by us.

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
