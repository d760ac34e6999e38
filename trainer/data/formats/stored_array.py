"""An array in a file, known from its header until its contents are asked for."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.formats.unpack import reading
from trainer.errors import refuse
from trainer.wording import quoted

_READ_BYTES = 2**24


@dataclass(frozen=True)
class StoredArray:
    """An array in a file. Its contents are mapped, or unpacked into the cache, on first use."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int
    order: Literal["C", "F"] = "C"
    member: str | None = None
    """Its name, in a file of several arrays."""
    unpack: Callable[[], AbstractContextManager[IO[bytes]]] | None = None
    """Opens the stream that `offset` counts in, if the file itself cannot be mapped."""
    bfloat16: bool = False
    """NumPy lacks that type, so `dtype` is that of its bits."""

    @classmethod
    def of(cls, path: Path, values: NDArray[Any], digest: str = "") -> "StoredArray":
        """Wrap values that are at hand. They can be cached only with a `digest` of them."""
        array = cls(path, values.shape, values.dtype, 0)
        vars(array)["_contents"] = values
        if digest:
            vars(array)["digest"] = digest, values.dtype.str
        return array

    def __str__(self) -> str:
        return str(self.path) + (f", array {quoted(self.member)}" if self.member else "")

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @cached_property
    def digest(self) -> tuple[str, str | None]:
        return cache.file_digest(self.path), self.member

    def read(self, rows: NDArray[np.int64] | slice = slice(None)) -> NDArray[Any]:
        values = np.asarray(self._contents[rows])
        return (values.astype(np.uint32) << 16).view(np.float32) if self.bfloat16 else values

    def read_as(self, rows: NDArray[np.int64], dtype: str) -> Iterator[NDArray[Any]]:
        """Read `rows` in blocks of a model's type. Refuses a value that the type cannot hold."""
        for block in cache.in_blocks(rows, 8 * max(1, math.prod(self.shape[1:]))):
            values = self.read(block)
            with np.errstate(invalid="ignore", over="ignore"):
                result = values.astype(dtype)
            is_float = result.dtype.kind == "f"
            changed = np.isinf(result) & ~np.isinf(values) if is_float else result != values
            if changed.any():
                row, *rest = map(int, np.unravel_index(changed.argmax(), changed.shape))
                reason = f"The model takes {dtype}, and {values[row, *rest]} is none."
                raise refuse(f"{self}, index {[int(block[row]), *rest]}", reason)
            yield result

    @cached_property
    def _contents(self) -> NDArray[Any]:
        cache.check_size(self.nbytes, str(self))
        if self.unpack:
            flat = cache.store(
                (self.nbytes,), np.uint8, self._unpacked(), lambda: self.digest
            ).array
        else:
            with reading(str(self)):
                self._check_length(self.path.stat().st_size - self.offset)
                flat = np.memmap(self.path, np.uint8, "r", self.offset, (self.nbytes,))
        return flat.view(self.dtype).reshape(self.shape, order=self.order)

    def _unpacked(self) -> Iterator[NDArray[np.uint8]]:
        assert self.unpack is not None
        with reading(str(self)), self.unpack() as stream:
            stream.read(self.offset)
            done = 0
            while chunk := stream.read(min(_READ_BYTES, self.nbytes - done)):
                done += len(chunk)
                yield np.frombuffer(chunk, np.uint8)
            # Reading on to the end is also what has the checksum compared.
            self._check_length(done + len(stream.read(1)))

    def _check_length(self, found: int) -> None:
        if found < self.nbytes:
            raise EOFError(f"it is cut short, at {found:,} of {self.nbytes:,} bytes")
        if found > self.nbytes and self.member is None:
            raise ValueError(f"it goes on after the shape {list(self.shape)} that its header gives")
