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
from trainer.state import Snapshot, copy_rows

_ALIGNMENT = 8
_CHUNK_BYTES = 4 * 2**20
_ROWS = "rows/"
"""In a patch, before the name of a tensor of which it has only some rows: their numbers."""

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
        self._followed: dict[str, tuple[int, int]] = {}
        """For each live tensor that changes by rows, its mark and its sum when it was copied."""

    @property
    def intact(self) -> bool:
        return checksum(self.snapshot()) == self._checksum

    @property
    def is_patch(self) -> bool:
        return any(name.startswith(_ROWS) for name in self._tensors)

    def fill(self, snapshot: Snapshot, its_checksum: int) -> None:
        changed, followed = self._changed_rows(snapshot), {}
        for name, tensor in self._distinct.items():
            live, rows = snapshot.tensors[name], changed.get(name)
            if changes := snapshot.changes.get(name):
                followed[name] = changes.mark(), self._sum(name, live, rows)
            copy_rows(tensor, live, slice(None) if rows is None else rows)
        self._followed = followed
        self._progress, self._checksum = json.dumps(snapshot.progress), its_checksum

    def checksum_of(self, live: Snapshot) -> int:
        """The `checksum` of a later state, of whose tables it reads only the changed rows."""
        changed = self._changed_rows(live)
        sums = [self._sum(name, t, changed.get(name)) for name, t in live.tensors.items()]
        return digest([sums, live.progress])

    def patch_to(self, live: Snapshot) -> Snapshot:
        """A later state with only the changed rows of its tables, for `apply` to a twin of this."""
        tensors = dict(live.tensors)
        for name, rows in self._changed_rows(live).items():
            tensors |= {name: tensors[name][rows], _ROWS + name: rows}
        return Snapshot(live.step, tensors, live.progress)

    def apply(self, patch: "SnapshotBuffer") -> None:
        for name, tensor in self._distinct.items():
            tensor[patch._tensors.get(_ROWS + name, ...)] = patch._tensors[name]
        self._progress, self._checksum, self._followed = patch._progress, patch._checksum, {}

    def patched(self, patch: "SnapshotBuffer") -> "SnapshotBuffer":
        """A copy, to which `patch` has been applied."""
        copy = SnapshotBuffer(outline(self.snapshot()))
        copy._bytes.copy_(self._bytes)
        copy.apply(patch)
        return copy

    def _changed_rows(self, live: Snapshot) -> dict[str, Tensor]:
        found = {name: live.changes[name].since(mark) for name, (mark, _) in self._followed.items()}
        return {name: rows for name, rows in found.items() if isinstance(rows, Tensor)}

    def _sum(self, name: str, live: Tensor, changed: Tensor | None) -> int:
        if changed is None:
            return int(word_sum(live))
        new, old = live.index_select(0, changed), self._tensors[name].index_select(0, changed.cpu())
        total = self._followed[name][1] + int(word_sum(new)) - int(word_sum(old))
        return (total + 2**31) % 2**32 - 2**31  # as an int32 wraps around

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
