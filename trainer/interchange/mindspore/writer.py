"""Writing a `.ckpt` that MindSpore's `load_checkpoint` reads."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

from torch import Tensor

from trainer.checkpoint.format.tensors import to_array
from trainer.errors import Problems
from trainer.interchange.mindspore import format
from trainer.interchange.mindspore.wire import bytes_field, field_header, integer_field
from trainer.wording import excerpt

_DTYPE_NAMES = {dtype: name for name, dtype in format.DTYPES.items()}


def write_ckpt(
    file: BinaryIO,
    tensors: Mapping[str, Tensor],
    strings: Mapping[str, str],
    slice_bytes: int = format.SLICE_BYTES,
) -> None:
    """Stream the entries, and end with a CRC: without one, a cut file can pass for a whole one."""
    _check(tensors, strings)
    crc = 0
    for piece in _messages(tensors, strings, slice_bytes):
        file.write(piece)
        crc = zlib.crc32(piece, crc)
    file.write(format.CRC_MARK + crc.to_bytes(format.CRC_BYTES, "big"))


def _check(tensors: Mapping[str, Tensor], strings: Mapping[str, str]) -> None:
    problems = Problems()
    for name, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_NAMES:
            problems.add(excerpt(name), f"A .ckpt cannot hold the type {tensor.dtype}.")
        if tensor.shape == (0,):
            problems.add(excerpt(name), "MindSpore would read this empty vector as a scalar.")
        if name in strings:
            problems.add(excerpt(name), "A .ckpt cannot hold a tensor and a string of one name.")
    problems.raise_if_any()


def _messages(
    tensors: Mapping[str, Tensor], strings: Mapping[str, str], slice_bytes: int
) -> Iterator[bytes | memoryview]:
    for name, tensor in tensors.items():
        content = to_array(tensor).data
        for start in range(0, max(len(content), 1), slice_bytes):
            part = content[start : start + slice_bytes]
            yield _entry_header(name, _DTYPE_NAMES[tensor.dtype], tensor.shape, len(part))
            yield part
    for name, string in strings.items():
        encoded = (string or "\0").encode(format.STRING_ENCODING)
        yield _entry_header(name, format.STRING, [0], len(encoded))
        yield encoded


def _entry_header(name: str, dtype: str, dims: Sequence[int], content_bytes: int) -> bytes:
    """Encode all of an entry but its content, which comes last and so needs no copy."""
    tensor = (
        b"".join(integer_field(format.TENSOR_DIMS, size) for size in dims)
        + bytes_field(format.TENSOR_DTYPE, dtype.encode())
        + field_header(format.TENSOR_CONTENT, content_bytes)
    )
    entry = (
        bytes_field(format.ENTRY_NAME, name.encode())
        + field_header(format.ENTRY_TENSOR, len(tensor) + content_bytes)
        + tensor
    )
    return field_header(format.CHECKPOINT_ENTRY, len(entry) + content_bytes) + entry
