"""From the messages of a `.ckpt` to tensors and strings.

Nothing is allocated on the word of a size in the file: a tensor's dims are compared with the bytes
that are there before it is built. Unknown fields are refused, since in a file with no checksum they
are the only sign of some damage.
"""

import math
from dataclasses import dataclass, field
from itertools import groupby, islice

import torch

from trainer.checkpoint.format.streaming import TensorMeta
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


@dataclass(frozen=True)
class IndexedTensor:
    """A tensor whose bytes have been checked, and are still views of its file."""

    meta: TensorMeta
    runs: list[memoryview]

    def read(self) -> bytearray:
        return bytearray().join(self.runs)

    def load(self) -> torch.Tensor:
        return tensor_of(self.read(), self.meta)


@dataclass
class Index:
    """What a file holds, by name."""

    tensors: dict[str, IndexedTensor] = field(default_factory=dict)
    strings: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class _Entry:
    name: str
    dtype: str
    dims: tuple[int, ...]
    content: memoryview


def parse(messages: memoryview) -> Index:
    """Check all entries, and group those that are slices of one tensor."""
    index = Index()
    for name, group in groupby(_entries(messages), key=lambda entry: entry.name):
        first, *others = group
        if name in index.tensors or name in index.strings:
            raise Malformed(f"{excerpt(name)} is stored twice")
        if any((other.dtype, other.dims) != (first.dtype, first.dims) for other in others):
            raise Malformed(f"the slices of {excerpt(name)} differ in type or shape")
        runs = [entry.content for entry in (first, *others)]
        if first.dtype == format.STRING:
            index.strings[name] = _string(name, bytearray().join(runs))
        else:
            index.tensors[name] = _stored(first, runs)
    return index


def tensor_of(content: bytearray, meta: TensorMeta) -> torch.Tensor:
    """View bytes as a tensor."""
    if not content:
        return torch.empty(meta.shape, dtype=meta.dtype)
    return torch.frombuffer(content, dtype=meta.dtype).view(meta.shape)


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


def _stored(entry: _Entry, runs: list[memoryview]) -> IndexedTensor:
    dtype, found = format.DTYPES.get(entry.dtype), sum(map(len, runs))
    if dtype is None:
        raise Unsupported(
            f'{excerpt(entry.name)} has the type "{excerpt(entry.dtype)}", which cannot be '
            f"read. The types that can: {', '.join(format.DTYPES)}."
        )
    # MindSpore reads dims [0] with one element as a scalar.
    shape = () if entry.dims == (0,) and found == dtype.itemsize else entry.dims
    # Zeros count as ones, because torch computes the strides of an empty tensor too.
    if math.prod(max(size, 1) for size in shape) > _MAX_ELEMENTS:
        raise Malformed(f"{excerpt(entry.name)} has a negative or impossible shape")
    expected = math.prod(shape) * dtype.itemsize
    if found != expected:
        raise Malformed(
            f"{excerpt(entry.name)} has {found:,} bytes, "
            f"but {entry.dtype} of shape {list(shape)} needs {expected:,}"
        )
    if dtype is torch.bool and any(bytes(run).translate(None, delete=b"\0\1") for run in runs):
        raise Malformed(f"{excerpt(entry.name)} has a Bool that is neither 0 nor 1")
    return IndexedTensor(TensorMeta(dtype, shape), runs)
