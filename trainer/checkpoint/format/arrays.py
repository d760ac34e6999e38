"""Tensors as plain bytes, and their safetensors encoding.

The safetensors library reads our files but does not write them: it cannot stream into a cipher
or a hash without a copy of the whole, and the order of its metadata differs from run to run.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.checkpoint.format.encryption import Bytes


@dataclass(frozen=True)
class Array:
    """A tensor as bytes, which needs no torch."""

    dtype: str
    """As safetensors names it: `F32`."""
    shape: tuple[int, ...]
    data: memoryview
    """Row-major and little-endian."""

    def rows(self, start: int, stop: int) -> "Array":
        """A view of a range of the first dimension."""
        stop = min(stop, self.shape[0])
        row = len(self.data) // self.shape[0]
        return Array(
            self.dtype, (stop - start, *self.shape[1:]), self.data[start * row : stop * row]
        )


Outline = Mapping[str, tuple[str, tuple[int, ...], int]]
"""Each tensor's type, shape and bytes."""


def encode(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> list[Bytes]:
    """Encode a safetensors file as parts, without copying. Equal input gives equal bytes."""
    outline = {name: (array.dtype, array.shape, len(array.data)) for name, array in arrays.items()}
    return [encode_header(outline, metadata), *(arrays[name].data for name in in_order(outline))]


def in_order(outline: Outline) -> list[str]:
    """Sort tensors as a file stores them: wide types first, so that every one is aligned."""
    widths = {name: size // max(math.prod(shape), 1) for name, (_, shape, size) in outline.items()}
    return sorted(outline, key=lambda name: (-widths[name], name))


def encode_header(outline: Outline, metadata: Mapping[str, str] | None) -> bytes:
    """Encode the length and the JSON header of a safetensors file."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    start = 0
    for name in in_order(outline):
        dtype, shape, size = outline[name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}
        start += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
