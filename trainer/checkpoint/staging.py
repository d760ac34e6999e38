"""The one buffer that holds a copy of the state while it is written in the background."""

import ctypes
import mmap
import os
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from trainer.checkpoint.format.arrays import Array
from trainer.checkpoint.format.tensors import dtype_name
from trainer.checkpoint.patches import STAMPS
from trainer.state import Rows, copy_rows, rows_where

_ALIGNMENT = 64


class StagingBuffer:
    """Host memory for one copy of some tensors. It is pinned if they are on a GPU."""

    def __init__(self, tensors: Mapping[str, Tensor], shared: bool) -> None:
        """Make room for tensors like these; if `shared`, in memory that a child can map."""
        self._meta = _meta(tensors)
        self.offsets: dict[str, int] = {}
        size = 0
        for name, tensor in tensors.items():
            self.offsets[name] = size
            size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        self.descriptor, memory = _allocate(max(size, 1), shared)
        self._bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._copies: dict[str, Tensor] = {}
        self._is_filled = False
        self.arrays: dict[str, Array] = {}
        for name, tensor in tensors.items():
            span = slice(self.offsets[name], self.offsets[name] + tensor.nbytes)
            self._copies[name] = self._bytes[span].view(tensor.dtype).view(tensor.shape)
            self.arrays[name] = Array(
                dtype_name(tensor.dtype), tuple(tensor.shape), memoryview(memory)[span]
            )
        self._gpus = {tensor.device for tensor in tensors.values() if tensor.is_cuda}
        # Registered in place: torch's pinned allocator rounds up to a power of two, and its
        # memory cannot be shared. If the driver refuses, the copies are only slower.
        self._pinned = bool(self._gpus) and not int(
            torch.cuda.cudart().cudaHostRegister(self._bytes.data_ptr(), len(memory), 0)
        )
        for gpu in () if self._pinned else self._gpus:
            # CUDA reports the refusal once more, at the next launch of a kernel.
            with suppress(RuntimeError):
                torch.ones(1, device=gpu)

    def fits(self, tensors: Mapping[str, Tensor]) -> bool:
        return _meta(tensors) == self._meta

    def touch(self) -> None:
        """Fault the pages in, which takes several times as long as a copy. Frees the GIL."""
        self._is_filled = False
        ctypes.memset(self._bytes.data_ptr(), 0, self._bytes.numel())

    def fill(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy the tensors in. Of one that comes with its stamps, only the changed rows."""
        changed: dict[str, Rows] = {}
        for name in tensors if self._is_filled else ():
            if (stamps := tensors.get(STAMPS + name)) is not None:
                rows = rows_where(stamps.cpu() != self._copies[STAMPS + name])
                changed[name] = changed[STAMPS + name] = rows
        self._is_filled = False
        with torch.no_grad():
            for name, tensor in tensors.items():
                if name in changed:
                    copy_rows(self._copies[name], tensor, changed[name])
                else:
                    self._copies[name].copy_(tensor, non_blocking=self._pinned)
        self._is_filled = True
        for gpu in self._gpus:
            torch.cuda.current_stream(gpu).synchronize()

    def release(self) -> None:
        """Unpin and close the buffer. The memory itself goes with the last view of it."""
        if self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())
        if self.descriptor is not None:
            os.close(self.descriptor)


def _meta(tensors: Mapping[str, Tensor]) -> list[object]:
    return [(name, tensor.dtype, tensor.shape, tensor.device) for name, tensor in tensors.items()]


def _allocate(size: int, shared: bool) -> tuple[int | None, mmap.mmap]:
    if not shared:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return None, memory
    # Unlike a file in /dev/shm, this has no quota and is freed however the processes end.
    descriptor = os.memfd_create("checkpoint")
    try:
        os.ftruncate(descriptor, size)
        return descriptor, mmap.mmap(descriptor, size, flags=mmap.MAP_SHARED)
    except OSError:
        os.close(descriptor)
        raise
