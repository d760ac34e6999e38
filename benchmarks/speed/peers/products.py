"""One large matrix product over and over: what no trainer can outrun. A step is one product."""

from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.speed.peers.job import Job, Log

SIDE = 1536
FLOPS = 2 * SIDE**3


def blas(job: Job) -> None:
    """MKL on x86, cuBLAS on a GPU."""
    _repeat(job, torch.mm)


def onednn(job: Job) -> None:
    _repeat(job, lambda a, b: torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], ""))


def _repeat(job: Job, product: Callable[[Tensor, Tensor], Tensor]) -> None:
    left, right = torch.randn(2, SIDE, SIDE, device=job.device)
    log, queued = Log(job), 1 if job.device == "cpu" else 100
    while True:
        for _ in range(queued):
            result = product(left, right)
        result[0, 0].item()  # waits for a GPU
        log.write(queued, None)
