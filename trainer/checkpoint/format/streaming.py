"""Reading parts of a safetensors file as it passes by, a few MiB at a time.

The safetensors library needs the whole file at hand, which a hash or a cipher rules out.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.regions import Slice, overlaps, rows_of
from trainer.checkpoint.format.tensors import DTYPES
from trainer.errors import RunError
from trainer.layout.placement import Region, shape_of

BLOCK_BYTES = 4 * 2**20
_MAX_HEADER_BYTES = 100_000_000


@dataclass(frozen=True)
class TensorMeta:
    """The type and shape of a tensor."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class SafetensorsHeader:
    raw: bytes
    metas: dict[str, TensorMeta]
    """In the order of their bytes."""
    metadata: dict[str, str]


@dataclass(frozen=True)
class ReadTarget:
    """A tensor to fill, with the region of the whole that it stands for."""

    region: Region
    tensor: Tensor

    def take(self, region: Region, values: Tensor) -> None:
        """Copy in the overlap with `values`, which are another region of the same tensor."""
        for here, there in overlaps(self.region, region):
            self.tensor[here].copy_(values[there])

    def take_rows(self, rows: Tensor, values: Tensor) -> None:
        """Copy in the overlap with `values`, which are whole rows with these numbers."""
        for dimension, runs in enumerate(self.region[1:], start=1):
            values = values.index_select(
                dimension, torch.tensor([*chain(*runs)], dtype=torch.int64)
            )
        top = 0
        for run in self.region[0]:
            inside = (rows >= run.start) & (rows < run.stop)
            places = (rows[inside] - run.start + top).to(self.tensor.device)
            self.tensor[places] = values[inside].to(self.tensor)
            top += len(run)


Routes = Mapping[str, Sequence[tuple[Region, ReadTarget]]]
"""By key in a file: the region that is stored there, with each target that wants of it."""


def new_target(name: str, meta: TensorMeta | None, wanted: Slice) -> ReadTarget:
    """Allocate a target for a slice, or raise if the stored tensor is absent or differs."""
    if meta is None or meta.shape != wanted.shape:
        raise RunError(f"The stored weights have no {name} of shape {list(wanted.shape)}.")
    try:
        return ReadTarget(wanted.region, torch.zeros(shape_of(wanted.region), dtype=meta.dtype))
    except RuntimeError:
        raise RunError(f"There is no room for {name[:100]!r}, as it is stored.") from None


class Stream:
    """Parses a safetensors file from chunks of its bytes: first `header`, then `deliver`."""

    def __init__(self, chunks: Iterable[bytes], name: str) -> None:
        self._chunks = iter(chunks)
        self._rest = memoryview(b"")
        self._name = name

    def header(self) -> SafetensorsHeader:
        start = self._read(8)
        length = int.from_bytes(start, "little")
        if length > _MAX_HEADER_BYTES:
            raise self._invalid("its header is too large")
        text = self._read(length)
        try:
            fields = json.loads(text.decode())
            metadata = dict(fields.pop("__metadata__", None) or {})
            return SafetensorsHeader(bytes(start + text), _metas(fields), metadata)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._invalid("its header is malformed") from None

    def deliver(self, header: SafetensorsHeader, routes: Routes) -> None:
        """Read to the end of the file, and copy each tensor to the targets that `routes` names."""
        for key, meta in header.metas.items():
            if not meta.nbytes:
                continue
            height = meta.shape[0] if meta.shape else 1
            row = meta.nbytes // height
            for start in range(0, height, step := max(BLOCK_BYTES // row, 1)):
                rows = range(start, min(start + step, height))
                block = self._read(len(rows) * row)
                for stored, target in routes.get(key, ()):
                    region = rows_of(stored, rows)
                    values = torch.frombuffer(block, dtype=meta.dtype)
                    target.take(region, values.view(shape_of(region)))
        if self._rest or any(self._chunks):
            raise self._invalid("it goes on after its last tensor")

    def _read(self, count: int) -> bytearray:
        # It grows as bytes arrive, so a false count costs no memory.
        found = bytearray()
        while (missing := count - len(found)) > 0:
            if not self._rest:
                if (chunk := next(self._chunks, None)) is None:
                    raise self._invalid("it ends too soon")
                self._rest = memoryview(chunk)
            found += self._rest[:missing]
            self._rest = self._rest[missing:]
        return found

    def _invalid(self, reason: str) -> Damaged:
        return Damaged(f"{self._name} is not a valid safetensors file ({reason})")


def _metas(fields: dict[str, Any]) -> dict[str, TensorMeta]:
    metas, position = {}, 0
    for key, field in sorted(fields.items(), key=lambda item: item[1]["data_offsets"]):
        if not all(type(size) is int and 0 <= size < 2**63 for size in field["shape"]):
            raise ValueError(key)
        metas[key] = meta = TensorMeta(DTYPES[field["dtype"]], tuple(field["shape"]))
        if field["data_offsets"] != [position, position + meta.nbytes]:
            raise ValueError(key)
        position += meta.nbytes
    return metas
