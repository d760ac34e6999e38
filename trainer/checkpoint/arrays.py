"""Tensors as plain bytes, and their safetensors encoding.

The safetensors library reads our files but does not write them: it cannot stream into a cipher
or a hash without a copy of the whole, and the order of its metadata differs from run to run.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.checkpoint.encryption import Bytes


@dataclass(frozen=True)
class Array:
    dtype: str
    """As safetensors names it: `F32`."""
    shape: tuple[int, ...]
    data: memoryview
    """Row-major and little-endian."""

    @property
    def item_size(self) -> int:
        return len(self.data) // max(math.prod(self.shape), 1)

    def rows(self, start: int, stop: int) -> "Array":
        stop = min(stop, self.shape[0])
        row = len(self.data) // self.shape[0]
        return Array(
            self.dtype, (stop - start, *self.shape[1:]), self.data[start * row : stop * row]
        )


def encode(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> list[Bytes]:
    """The parts of a safetensors file, without copying. Equal input gives equal bytes."""
    # Wide types first, so that every tensor is aligned.
    names = sorted(arrays, key=lambda name: (-arrays[name].item_size, name))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    start = 0
    for name in names:
        array = arrays[name]
        stop = start + len(array.data)
        header[name] = {"dtype": array.dtype, "shape": array.shape, "data_offsets": [start, stop]}
        start = stop
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little") + text, *(arrays[name].data for name in names)]
