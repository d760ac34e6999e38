"""Getting examples to the step: a block of steps at a time, resident or prefetched."""

import math
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from trainer.data.sources import Source
from trainer.engine.order import Division, Integers
from trainer.runtime.device import free_bytes
from trainer.schema.execution import SinkSpec

MAX_BLOCK_STEPS = 1024
_MAX_BLOCK_EXAMPLES = 2**18
_MAX_STAGED_BYTES = 32 * 2**20
_STREAMED_BLOCK_SECONDS = 0.1
"""How long a streamed block should take to read, as a stop has to wait for it."""

Planner = Callable[[range], tuple[Integers, Integers]]
"""The rows and keys of some steps."""


class Feed:
    """Owns the tensors that the step reads its batches from.

    Resident data is uploaded once, and a block is just indices into it. Otherwise a thread gathers
    each block's examples ahead of time, and the indices point into that block. The blocks of a
    streamed source start at one step, and grow as far as its speed allows. No bit depends on them.
    """

    def __init__(
        self, source: Source, division: Division, spec: SinkSpec, device: torch.device
    ) -> None:
        self._source = source
        self._device = device
        arrays, fields = source.arrays, source.fields
        each = sum(math.prod(f.shape) * np.dtype(f.dtype).itemsize for f in fields.values())
        room = free_bytes(device)
        # A file that is mapped, or a view whose rows overlap, would have to be copied whole.
        in_memory = all(
            array.flags.c_contiguous and not isinstance(array, np.memmap)
            for array in arrays.values()
        )
        fits = in_memory and (room is None or each * len(source) < room / 4)
        whole = arrays.keys() == fields.keys()
        self.resident = whole and (fits if spec.resident == "auto" else spec.resident)
        self._depth = spec.prefetch if source.can_prefetch and not self.resident else 0

        per_step = division.passes * division.micro
        limit = _MAX_BLOCK_EXAMPLES if self.resident else _MAX_STAGED_BYTES // each
        self.capacity = max(1, min(MAX_BLOCK_STEPS, limit // per_step))
        shape = (self.capacity * division.passes, division.micro)
        self.rows = torch.arange(self.capacity * per_step, device=device).view(shape)
        self.keys = torch.zeros(shape, dtype=torch.int64, device=device)
        self.seeds: list[int] = []
        """The first key of each of the block's passes, where the host can read it for free."""
        if not self.resident:
            arrays = {
                n: np.zeros((self.rows.numel(), *f.shape), f.dtype) for n, f in fields.items()
            }
        self.tables = {
            name: torch.from_numpy(np.require(arrays[name], requirements=["C", "W"])).to(device)
            for name in fields
        }

        self._pool = ThreadPoolExecutor(1, thread_name_prefix="prefetch")
        self._ahead: deque[tuple[range, Future[list[Tensor]]]] = deque()
        self._block = range(0)
        self._block_steps = 1 if source.streamed else self.capacity

    def follow(self, planner: Planner, last_step: int) -> None:
        self._planner = planner
        self._last_step = last_step
        self._block = range(0)
        self._drop_ahead()

    def load(self, step: int) -> range:
        """Make sure that `step` is on the device, and return the block that holds it."""
        if step in self._block:
            return self._block
        self._block = range(0)
        if self._ahead and step in self._ahead[0][0]:
            block, future = self._ahead.popleft()
            prepared = future.result()
        else:
            self._drop_ahead()
            prepared = self._prepare(block := self._block_from(step))
        tables = [self.keys, *([self.rows] if self.resident else self.tables.values())]
        for table, content in zip(tables, prepared, strict=True):
            table[: len(content)].copy_(content, non_blocking=True)
        self._block, self.seeds = block, prepared[0][:, 0].tolist()
        while len(self._ahead) < self._depth:
            upcoming = self._block_from((self._ahead[-1][0] if self._ahead else block).stop)
            if not upcoming:
                break
            self._ahead.append((upcoming, self._pool.submit(self._prepare, upcoming)))
        return block

    def _drop_ahead(self) -> None:
        while self._ahead:
            self._ahead.pop()[1].cancel()

    def _block_from(self, step: int) -> range:
        return range(step, min(step + self._block_steps, self._last_step + 1))

    def _prepare(self, block: range) -> list[Tensor]:
        rows, keys = self._planner(block)
        if self.resident:
            return [torch.from_numpy(keys), torch.from_numpy(rows)]
        started = time.perf_counter()
        taken = self._source.take(rows.ravel(), keys.ravel())
        if self._source.streamed:
            growth = min(4, _STREAMED_BLOCK_SECONDS / (time.perf_counter() - started))
            self._block_steps = max(1, min(self.capacity, int(len(block) * growth)))
        tensors = [torch.from_numpy(array) for array in (keys, *map(taken.get, self.tables))]
        return [t.pin_memory() for t in tensors] if self._device.type == "cuda" else tensors
