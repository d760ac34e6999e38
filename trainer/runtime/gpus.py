"""What a process that has yet to fork may know of the GPUs. CUDA does not survive a fork."""

import json
import os
from functools import cache
from typing import NamedTuple

import torch

from trainer.process.children import ForkedProcess

_FIRST_WITH_BF16 = 8
"""The major version of the compute capability."""
_REAL_QUERIES = {
    name: getattr(torch.cuda, name) for name in ("device_count", "is_current_stream_capturing")
}
"""Questions that libraries ask of any tensor or machine. The first starts CUDA under MIG."""


class Gpu(NamedTuple):
    """A GPU, as far as a config's open values depend on it."""

    memory: int
    """In bytes."""
    has_bf16: bool


def stay_forkable() -> None:
    """Keep torch, and libraries on it, from starting a thread pool or CUDA in this process."""
    torch.set_num_threads(1)
    # With it, `is_available` goes by `device_count`.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    vars(torch.cuda).update(
        device_count=lambda: len(visible_gpus()), is_current_stream_capturing=lambda: False
    )


def allow_cuda() -> None:
    """Undo `stay_forkable`, in a process that is about to compute and will fork no more."""
    vars(torch.cuda).update(_REAL_QUERIES)


def visible_gpus() -> list[Gpu]:
    """Describe the GPUs that this process may use, without starting CUDA in it."""
    if not torch.backends.cuda.is_built():
        return []
    if torch.cuda.is_initialized():
        return _described()
    return _described_by_a_fork(os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _described_by_a_fork(_visible: str | None) -> list[Gpu]:
    reading, writing = os.pipe()

    def describe() -> int:
        allow_cuda()
        os.write(writing, json.dumps(_described()).encode())
        return 0

    fork = ForkedProcess(describe)
    os.close(writing)
    with os.fdopen(reading) as answer:
        found = answer.read()
    # If the driver fails, the fork has said why.
    return [] if fork.wait() else [Gpu(*each) for each in json.loads(found)]


def _described() -> list[Gpu]:
    each = map(torch.cuda.get_device_properties, range(_REAL_QUERIES["device_count"]()))
    return [Gpu(gpu.total_memory, gpu.major >= _FIRST_WITH_BF16) for gpu in each]
