"""A copy of the state in one buffer, to keep in memory or to send to other ranks."""

import hashlib
import json
from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.runtime.group import Group
from trainer.state import Snapshot

_ALIGNMENT = 8


def checksum(snapshot: Snapshot) -> int:
    """Differs whenever a single bit does."""
    return digest([tensor_sums(snapshot), snapshot.progress])


def tensor_sums(snapshot: Snapshot) -> list[int]:
    """The sums are taken where the tensors are."""
    return [int(_words(tensor).sum(dtype=torch.int32)) for tensor in snapshot.tensors.values()]


def digest(value: object) -> int:
    """Of any JSON value, and small enough for an int64 tensor."""
    text = json.dumps(value, sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def _words(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8 if tensor.element_size() % 4 else torch.int32)


class Capsule:
    """It lives in host memory, so it outlasts a fault of the device's."""

    def __init__(self, like: Mapping[str, Tensor]) -> None:
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in like.values()]
        self._bytes = torch.empty(sum(sizes), dtype=torch.uint8)
        self._tensors = {
            name: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for (name, tensor), piece in zip(like.items(), self._bytes.split(sizes), strict=True)
        }
        self._progress = b""

    def fill(self, snapshot: Snapshot) -> None:
        for name, tensor in self._tensors.items():
            tensor.copy_(snapshot.tensors[name])
        self._progress = json.dumps(snapshot.progress).encode()

    def snapshot(self) -> Snapshot:
        progress = json.loads(self._progress)
        return Snapshot(progress["step"], self._tensors, progress)

    def broadcast(self, group: Group, source: int) -> None:
        """Every rank's capsule becomes that of `source`. If this fails, the others are garbage."""
        length = torch.tensor(len(self._progress))
        group.broadcast(length, source)
        text = bytearray(self._progress.ljust(int(length))[: int(length)])
        group.broadcast(torch.frombuffer(text, dtype=torch.uint8), source)
        group.broadcast(self._bytes, source)
        self._progress = bytes(text)
