"""One rank's checkpoint, whose tensors stay on disk until they are asked for.

No file is kept open or mapped, as a job may have more ranks than a process has descriptors.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from trainer.checkpoint.format.streaming import Stream, TensorMeta
from trainer.checkpoint.format.weights_file import is_safetensors
from trainer.checkpoint.inputs import DamagedSource, KeyFile, reading
from trainer.errors import refuse
from trainer.interchange.mindspore.entries import Index, IndexedTensor, tensor_of
from trainer.interchange.mindspore.reader import index_ckpt, mapped
from trainer.interchange.mindspore.safetensors_crc import crc_matches
from trainer.interchange.mindspore.wire import Malformed

OWN_RANK = "cur_rank"
"""The entry in which a save on failure records the rank that wrote it."""

_CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class RankTensor:
    """A tensor or a slice in a rank's file."""

    meta: TensorMeta
    read: Callable[[], bytearray]

    def load(self) -> torch.Tensor:
        return tensor_of(self.read(), self.meta)

    def equals(self, other: "RankTensor") -> bool:
        """Compare bits, so that a NaN equals itself."""
        return self.meta == other.meta and self.read() == other.read()


@dataclass(frozen=True)
class RankFile:
    """A verified file. Only an encrypted one is in memory."""

    path: Path
    tensors: dict[str, RankTensor]
    strings: dict[str, str]
    checked: str
    """What vouches for the bytes, in words."""
    encrypted: bool


def open_rank_file(path: Path, key_file: KeyFile) -> RankFile:
    """Verify and list a `.ckpt` or a safetensors file."""
    try:
        with reading(path, key_file):
            return _open(path, key_file)
    except DamagedSource as damage:
        # `mode=inspect` shows the clause under the name of the whole folder.
        raise DamagedSource(path, f"{path.parent.name}/{path.name}: {damage.clause}") from None


def _open(path: Path, key_file: KeyFile) -> RankFile:
    status = path.stat()
    if not status.st_size:
        raise Malformed("it is empty")
    data, cipher = mapped(path), None
    if is_safetensors(bytes(data[:9])):
        index, checked = _index_safetensors(data, path)
    else:
        index, checked, cipher = index_ckpt(data, path, key_file)

    def reader(stored: IndexedTensor) -> Callable[[], bytearray]:
        if cipher:
            return stored.read
        spans = [(_address(run) - _address(data), len(run)) for run in stored.runs if run]
        return partial(_read, path, _version(status), spans)

    tensors = {
        name: RankTensor(stored.meta, reader(stored)) for name, stored in index.tensors.items()
    }
    return RankFile(path, tensors, index.strings, checked, cipher is not None)


def _index_safetensors(data: memoryview, path: Path) -> tuple[Index, str]:
    chunks = (bytes(data[at : at + _CHUNK_BYTES]) for at in range(0, len(data), _CHUNK_BYTES))
    header = Stream(chunks, "it").header()
    index, start = Index(strings=dict(header.metadata)), len(header.raw)
    if index.strings.pop("format", "ms") != "ms":
        raise refuse(str(path), "MindSpore did not write it, so it is no rank's checkpoint.")
    for name, meta in header.metas.items():
        index.tensors[name] = IndexedTensor(meta, [data[start : start + meta.nbytes]])
        start += meta.nbytes
    if start != len(data):
        raise Malformed(f"it has {len(data):,} bytes, but its header needs {start:,}")
    if (crc := index.strings.pop("crc_num", None)) is None:
        return index, "structure only: the file has no checksum"
    tensors = {name: each.load() for name, each in index.tensors.items()}
    if not crc_matches(tensors, crc):
        raise Malformed("its crc_num does not match its tensors")
    return index, "the CRC matches"


def _address(view: memoryview) -> int:
    """Find where a view begins in memory, as it does not tell its offset in the file."""
    return int(np.frombuffer(view, np.uint8).ctypes.data)


def _version(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _read(path: Path, version: tuple[int, int], spans: list[tuple[int, int]]) -> bytearray:
    content = bytearray(sum(size for _, size in spans))
    rest = memoryview(content)
    with reading(path), path.open("rb") as file:
        for start, size in spans:
            file.seek(start)
            file.readinto(rest[:size])
            rest = rest[size:]
        if _version(os.fstat(file.fileno())) != version:
            raise refuse(str(path), "It changed while it was read. Is its job still saving?")
    return content
