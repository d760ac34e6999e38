"""Choosing a device, setting a process up to compute on it reproducibly, and describing it."""

import ctypes
import hashlib
import mmap
import os

import torch
from torch import Tensor

from trainer.errors import refuse
from trainer.runtime import contention
from trainer.runtime.determinism import prefer_determinism
from trainer.runtime.gpus import allow_cuda
from trainer.torch_internals import is_in_torch_dispatch_mode

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4


def has_fast_bfloat16() -> bool:
    """Whether this processor multiplies matrices faster in bfloat16 than in float32."""
    units = torch.cpu.get_capabilities()
    # Intel's AVX-512 instruction is slower than float32.
    return bool(units.get("amx_bf16") or (is_amd_with_avx512() and units.get("avx512_bf16")))


def choose_device(requested: str, processes: int = 1) -> torch.device:
    """Choose the kind of device for `processes` workers, each of which needs its own GPU."""
    if requested == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if gpus >= processes:
        return torch.device("cuda")
    if requested == "cuda":
        raise refuse(
            "device",
            f"This needs {processes} GPU(s), one for each worker and spare, and PyTorch "
            f"{torch.__version__} sees {gpus}. Use device=cpu or device=auto.",
        )
    return torch.device("cpu")


def set_up_device(kind: str, slot: int, threads: int) -> torch.device:
    """Set this process up as the host's worker number `slot`, and return its device."""
    allow_cuda()
    torch.set_num_threads(threads)
    if threads > 1:
        contention.watch()
    _keep_freed_memory()
    if kind == "cpu":
        return torch.device("cpu")
    prefer_determinism()
    torch.cuda.set_device(slot)
    return torch.device("cuda", slot)


def seed_generator(device: torch.device, seed: int) -> None:
    """Seed torch's generator for `device`, and the CPU's, from which LayerDrop draws anywhere."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def free_bytes(device: torch.device) -> int | None:
    """Return the device's free memory. None for the CPU, where the data already is."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else None


def keep_no_freed_memory() -> None:
    """Make malloc give large blocks back to the system at once.

    This is for a process that is short of memory: holes in a heap that only grows can double it.
    """
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_MAX, 2**16)
        mallopt(_M_MMAP_THRESHOLD, 2**20)
        mallopt(_M_TRIM_THRESHOLD, 2**24)


def release_freed_memory() -> None:
    """Give freed heap memory back to the system, after work that needed more than a step."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def drop_pages(address: int, size: int) -> None:
    """Give back the pages within a range that is read no more. Its addresses stay valid."""
    start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
    length = max(0, address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _keep_freed_memory() -> None:
    # By default glibc gives large blocks back at once, and each step would fault them in again.
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt is not None:
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


_LIBRARY_SETTINGS = ("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA")
"""They make torch's libraries compute as on another processor."""


def describe_machine(device: torch.device) -> dict[str, str]:
    """Describe what this machine contributes to the bits of a step.

    Two machines that round alike get equal descriptions. The keys are words for a message.
    """
    found = {"the version of torch": str(torch.__version__)}
    if device.type == "cuda":
        return found | {"the kind of GPU": torch.cuda.get_device_name(device)}
    return found | {"the kind of processor": _processor()}


def _processor() -> str:
    """Name the processor by its maker and features.

    Kernels are chosen by the maker and the instruction sets, not by the clock or the cores.
    """
    capabilities = torch.cpu.get_capabilities()
    maker = str(capabilities.get("cpu_name", "")).partition(" ")[0]
    traits = sorted(name for name, present in capabilities.items() if present is True)
    traits += [f"{name}={os.environ[name]}" for name in _LIBRARY_SETTINGS if name in os.environ]
    features = hashlib.sha256(" ".join(traits).encode()).hexdigest()[:8]
    return f"{maker} {torch.backends.cpu.get_cpu_capability()}, features {features}".strip()


def is_amd_with_avx512() -> bool:
    """Tell whether the processor is AMD's with AVX-512, which MKL's products leave unused."""
    units = torch.cpu.get_capabilities()
    return bool(units.get("avx512_f") and units.get("sse4a"))


def is_traced(tensor: Tensor) -> bool:
    """Tell whether a tensor has no values, or a trace would take them as constant."""
    return type(tensor) is not Tensor or tensor.is_meta or is_in_torch_dispatch_mode()


def is_readable(tensor: Tensor) -> bool:
    """Tell whether a step may use the tensor's values as plain numbers, which saves operators.

    They must need no wait for a GPU, and no trace may take them as constant.
    """
    return type(tensor) is Tensor and tensor.is_cpu and not is_in_torch_dispatch_mode()


def is_eager_on_gpu(tensor: Tensor) -> bool:
    """Tell whether each operator on the tensor is a kernel of a GPU. The meta device stands in."""
    return type(tensor) is Tensor and not tensor.is_cpu
