"""From the messages of a `.ckpt` to tensors and strings.

Nothing is allocated on the word of a size in the file: a tensor is built from the bytes that are
there, and only then compared with its dims. Unknown fields are refused, since in a file with no
checksum they are the only sign of some damage.
"""

import math
from dataclasses import dataclass, field
from itertools import groupby, islice

import torch

from trainer.errors import RunError
from trainer.interchange.mindspore import format
from trainer.interchange.mindspore.wire import Malformed, read_fields, read_packed
from trainer.wording import excerpt

MAX_ENTRIES = 200_000
MAX_RANK = 16
MAX_NAME_BYTES = 4096
_MAX_ELEMENTS = 2**56


class Unsupported(RunError):
    """The file may be sound, but holds what we do not read. The message is a whole sentence."""


@dataclass
class Contents:
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    strings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Entry:
    name: str
    dtype: str
    dims: tuple[int, ...]
    content: memoryview


def parse(messages: memoryview) -> Contents:
    """Decode all entries, and join those that are slices of one tensor."""
    contents = Contents()
    for name, group in groupby(_entries(messages), key=lambda entry: entry.name):
        first, *others = group
        if name in contents.tensors or name in contents.strings:
            raise Malformed(f"{excerpt(name)} is stored twice")
        if any((other.dtype, other.dims) != (first.dtype, first.dims) for other in others):
            raise Malformed(f"the slices of {excerpt(name)} differ in type or shape")
        content = bytearray().join(entry.content for entry in (first, *others))
        if first.dtype == format.STRING:
            contents.strings[name] = _string(name, content)
        else:
            contents.tensors[name] = _tensor(first, content)
    return contents


def _entries(messages: memoryview) -> list[_Entry]:
    entries: list[_Entry] = []
    for number, body in read_fields(messages):
        if number != format.CHECKPOINT_ENTRY or isinstance(body, int):
            raise Malformed(f"field {number} stands where entry {len(entries) + 1} should")
        if len(entries) == MAX_ENTRIES:
            raise Unsupported(f"It has more than {MAX_ENTRIES:,} entries, which is the limit.")
        entries.append(_entry(body))
    if not entries:
        raise Malformed("it has no entries")
    return entries


def _entry(body: memoryview) -> _Entry:
    parts: dict[int, memoryview] = {}
    for number, value in read_fields(body):
        _keep(parts, number, value, (format.ENTRY_NAME, format.ENTRY_TENSOR, format.ENTRY_MAP))
    if format.ENTRY_NAME not in parts:
        raise Malformed("an entry has no name")
    name = _text(parts[format.ENTRY_NAME])
    if format.ENTRY_MAP in parts:
        raise Unsupported(
            f"{excerpt(name)} is a map tensor (a hash-table embedding), which cannot be read. "
            "Save the checkpoint without it (`choice_func`)."
        )
    if format.ENTRY_TENSOR not in parts:
        raise Malformed(f"{excerpt(name)} has no tensor")
    return _tensor_entry(name, parts[format.ENTRY_TENSOR])


def _tensor_entry(name: str, body: memoryview) -> _Entry:
    dims: list[int] = []
    parts: dict[int, memoryview] = {}
    for count, (number, value) in enumerate(read_fields(body), start=1):
        if number != format.TENSOR_DIMS:
            _keep(parts, number, value, (format.TENSOR_DTYPE, format.TENSOR_CONTENT))
        else:
            dims += [value] if isinstance(value, int) else islice(read_packed(value), MAX_RANK + 1)
        if len(dims) > MAX_RANK or count > MAX_RANK + 2:
            raise Malformed(f"{excerpt(name)} has more than {MAX_RANK} dimensions")
    if len(parts) < 2:
        raise Malformed(f"{excerpt(name)} lacks its type or its content")
    dtype = _text(parts[format.TENSOR_DTYPE])
    return _Entry(name, dtype, tuple(dims), parts[format.TENSOR_CONTENT])


def _keep(
    parts: dict[int, memoryview], number: int, value: int | memoryview, known: tuple[int, ...]
) -> None:
    if number not in known or number in parts or isinstance(value, int):
        raise Malformed(f"an entry has an unknown or repeated field {number}")
    parts[number] = value


def _text(data: memoryview) -> str:
    if len(data) > MAX_NAME_BYTES:
        raise Malformed(f"a name is longer than {MAX_NAME_BYTES} bytes")
    try:
        return str(data, "utf-8")
    except UnicodeDecodeError:
        raise Malformed("a name is not UTF-8") from None


def _string(name: str, content: bytearray) -> str:
    try:
        return content.decode(format.STRING_ENCODING).rstrip("\0")
    except UnicodeDecodeError:
        raise Malformed(f"the string {excerpt(name)} is not UTF-32") from None


def _tensor(entry: _Entry, content: bytearray) -> torch.Tensor:
    dtype = format.DTYPES.get(entry.dtype)
    if dtype is None:
        raise Unsupported(
            f'{excerpt(entry.name)} has the type "{excerpt(entry.dtype)}", which cannot be '
            f"read. The types that can: {', '.join(format.DTYPES)}."
        )
    # MindSpore reads dims [0] with one element as a scalar.
    shape = () if entry.dims == (0,) and len(content) == dtype.itemsize else entry.dims
    # Zeros count as ones, because torch computes the strides of an empty tensor too.
    if math.prod(max(size, 1) for size in shape) > _MAX_ELEMENTS:
        raise Malformed(f"{excerpt(entry.name)} has a negative or impossible shape")
    expected = math.prod(shape) * dtype.itemsize
    if len(content) != expected:
        raise Malformed(
            f"{excerpt(entry.name)} has {len(content):,} bytes, "
            f"but {entry.dtype} of shape {list(shape)} needs {expected:,}"
        )
    if not content:
        return torch.empty(shape, dtype=dtype)
    if dtype is torch.bool and content.translate(None, delete=b"\0\1"):
        raise Malformed(f"{excerpt(entry.name)} has a Bool that is neither 0 nor 1")
    return torch.frombuffer(content, dtype=dtype).view(shape)
