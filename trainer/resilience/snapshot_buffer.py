"""A copy of some of the state in one buffer, to keep in memory or to send to other ranks."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.checkpoint.format.tensors import untie
from trainer.distributed.collectives import (
    as_bytes,
    broadcast_json,
    describe_tensor,
    empty_as_described,
    receive_json,
    send_json,
)
from trainer.distributed.group import Group
from trainer.engine.shard_checksum import word_sum
from trainer.state import Snapshot

_ALIGNMENT = 8
_CHUNK_BYTES = 4 * 2**20

Outline = Mapping[str, Any]
"""By name, a tensor's type and shape, or the name that it is tied to. It is plain JSON."""


def checksum(snapshot: Snapshot) -> int:
    """A checksum of the tensors and the progress, which any flipped bit changes."""
    return digest([tensor_sums(snapshot), snapshot.progress])


def tensor_sums(snapshot: Snapshot) -> list[int]:
    return [int(word_sum(tensor)) for tensor in snapshot.tensors.values()]


def digest(value: object) -> int:
    """Hash any JSON value to a number that fits an int64 tensor."""
    text = json.dumps(value, sort_keys=True)
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7])


def outline(snapshot: Snapshot) -> Outline:
    """Describe the tensors of a snapshot, so that a buffer can be made for them."""
    tied = untie(snapshot.tensors)[1]
    return {
        name: tied.get(name) or describe_tensor(tensor) for name, tensor in snapshot.tensors.items()
    }


class SnapshotBuffer:
    """A snapshot in host memory, where it outlasts a fault of the device."""

    def __init__(self, contents: Outline) -> None:
        like = {
            name: empty_as_described(form, torch.device("meta"))
            for name, form in contents.items()
            if not isinstance(form, str)
        }
        sizes = [_room_for(tensor) for tensor in like.values()]
        self._bytes = torch.empty(sum(sizes), dtype=torch.uint8)
        self._distinct = {
            name: piece[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for (name, tensor), piece in zip(like.items(), self._bytes.split(sizes), strict=True)
        }
        self._tensors = {
            name: self._distinct[form if isinstance(form, str) else name]
            for name, form in contents.items()
        }
        self._progress = ""
        self._checksum = 0

    @property
    def intact(self) -> bool:
        return checksum(self.snapshot()) == self._checksum

    def fill(self, snapshot: Snapshot, its_checksum: int) -> None:
        for name, tensor in self._distinct.items():
            tensor.copy_(snapshot.tensors[name])
        self._progress, self._checksum = json.dumps(snapshot.progress), its_checksum

    def snapshot(self) -> Snapshot:
        progress = json.loads(self._progress)
        return Snapshot(progress["step"], self._tensors, progress)

    def broadcast(self, group: Group, source: int) -> None:
        """Copy the buffer of `source` to every rank. If this fails, theirs hold garbage."""
        self._progress, self._checksum = broadcast_json(
            group, [self._progress, self._checksum], source
        )
        group.broadcast(self._bytes, source)

    @staticmethod
    def send(snapshot: Snapshot, its_checksum: int, group: Group, rank: int) -> None:
        """Send a snapshot a chunk at a time, so that the sender needs no copy of the whole."""
        contents = outline(snapshot)
        send_json(group, [contents, json.dumps(snapshot.progress), its_checksum], rank)
        distinct = [
            t for name, t in snapshot.tensors.items() if not isinstance(contents[name], str)
        ]
        for chunk in _chunks(distinct):
            pieces = []
            for tensor in chunk:
                padding = torch.zeros(_room_for(tensor) - tensor.nbytes, dtype=torch.uint8)
                pieces += [as_bytes(tensor.cpu().contiguous()), padding]
            group.send(torch.cat(pieces[:-1]) if len(chunk) > 1 else pieces[0], rank)

    @staticmethod
    def receive(group: Group, rank: int) -> "SnapshotBuffer":
        contents, *rest = receive_json(group, rank)
        buffer = SnapshotBuffer(contents)
        buffer._progress, buffer._checksum = rest
        start = 0
        for *others, last in _chunks(buffer._distinct.values()):
            last_start = start + sum(map(_room_for, others))
            group.receive(buffer._bytes[start : last_start + last.nbytes], rank)
            start = last_start + _room_for(last)
        return buffer


def _room_for(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT


def _chunks(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group small tensors into one transfer, as each transfer waits for both ranks."""
    chunks: list[list[Tensor]] = []
    room = 0
    for tensor in filter(Tensor.numel, tensors):
        if tensor.nbytes > room:
            chunks.append([])
            room = _CHUNK_BYTES
        chunks[-1].append(tensor)
        room -= tensor.nbytes
    return chunks
