"""What one worker's device can do at best, in FLOP/s."""

import re
import time
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

# NVIDIA's dense TFLOP/s: in fp32, and on tensor cores in 16 bits. The first match counts.
_GPUS = {
    "B200": (75, 2250),
    "H[12]00 NVL": (60, 835),
    "H100 PCIe": (51, 756),
    "H[12]00": (67, 989),
    "A100": (19.5, 312),
    "L40S": (91.6, 362),
    "L40": (90.5, 181),
    "L4": (30.3, 121),
    "V100-SXM2": (15.7, 125),
    "V100-PCIE": (14, 112),
    "T4": (8.1, 65),
}
_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SIZES = (128, 256, 512, 1024, 2048, 4096)
_REPEATS = 5
_LONG_ENOUGH_SECONDS = 0.004


def known_peak(gpu: str, precision: str) -> float | None:
    """Look a GPU's peak up by its CUDA name. None for a MIG slice, which has only a part."""
    for pattern, (fp32, low) in _GPUS.items():
        if re.search(rf"\b{pattern}\b", gpu, re.IGNORECASE) and "MIG" not in gpu:
            return 1e12 * (fp32 if precision == "fp32" else low)
    return None


@cache
def measured_peak(device: torch.device, precision: str) -> float:
    """Measure the best rate of square matrix products, by any library that a step may use."""
    # A processor without units for the low type is faster in float32.
    types = {torch.float32, _TYPES[precision]}
    rates = [_best_rate(partial(torch.ones, device=device, dtype=dtype)) for dtype in types]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        rates.append(_best_rate(lambda shape: torch.ones(shape).to_mkldnn()))
    return max(rates)


def _best_rate(matrix_of: Callable[[tuple[int, int]], Tensor]) -> float:
    best = 0.0
    for size in _SIZES:
        matrix = matrix_of((size, size))
        seconds = min(_time_product(matrix) for _ in range(_REPEATS))
        best = max(best, 2 * size**3 / seconds)
        if seconds > _LONG_ENOUGH_SECONDS:
            break
    return best


def _time_product(matrix: Tensor) -> float:
    started = time.perf_counter()
    functional.linear(matrix, matrix)
    if matrix.is_cuda:
        torch.cuda.synchronize()
    return time.perf_counter() - started
