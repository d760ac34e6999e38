"""Loads compiled steps and our kernels, and runs them."""

import ctypes
import os
import platform
import subprocess
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from trainer.engine.kernels.cache import cached_library
from trainer.engine.kernels.toolchain import compiler, compiler_failure
from trainer.runtime import contention

_SOURCES = [Path(__file__).with_name(name) for name in ("product.cpp", "repeat.cpp", "team.cpp")]


class _Program(ctypes.Structure):
    _fields_ = (
        ("step", c_void_p),
        ("tensors", c_void_p),
        ("tensor_count", c_int64),
        ("threads", c_int64),
        ("calls_torch", c_int64),
        ("halt", c_void_p),
        ("failure", c_char_p),
    )


class Program:
    """A compiled step, bound to its tensors. `halt` is one of them: a float32 that ends repeats."""

    def __init__(self, code: bytes, tensors: Sequence[Tensor], halt: Tensor) -> None:
        self._repeat = kernels().train_repeat
        library = _load(code)
        library.train_calls_torch.restype = c_bool
        self._tensors = list(tensors)
        # The handle of a tensor is the address of a pointer to its implementation.
        self._pointers = (c_void_p * len(tensors))(*(tensor._cdata for tensor in tensors))
        start, size = ctypes.addressof(self._pointers), ctypes.sizeof(c_void_p)
        self._handles = (c_void_p * len(tensors))(*range(start, start + size * len(tensors), size))
        self._program = _Program(
            step=ctypes.cast(library.train_step, c_void_p),
            tensors=ctypes.addressof(self._handles),
            tensor_count=len(tensors),
            threads=torch.get_num_threads(),
            calls_torch=library.train_calls_torch(),
            halt=halt.data_ptr(),
        )
        self._address = ctypes.addressof(self._program)

    def __call__(self) -> None:
        self.repeat(1, 0.0)

    def repeat(self, most: int, seconds: float) -> int:
        """Run the step up to `most` times, and return how often.

        It runs at least once, and then until `seconds` have passed or it halts.
        """
        done: int = self._repeat(self._address, most, seconds, contention.busy)
        if failure := self._program.failure:
            raise RuntimeError(failure.decode(errors="replace"))
        return done


@cache
def kernels() -> ctypes.CDLL:
    """Load our kernels. Compiled steps find them by name, so this comes before any step."""
    library = _load(cached_library("kernels", None, build_kernels), ctypes.RTLD_GLOBAL)
    library.train_repeat.restype = c_int64
    library.train_repeat.argtypes = [c_void_p, c_int64, c_double, c_bool]
    return library


@cache
def _load(code: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """Load a library from memory, so that nothing that happens to the cache reaches a step."""
    # It stays open: the loader would take another file of the same name for this one.
    descriptor = os.memfd_create("train-library")
    path = Path(f"/proc/self/fd/{descriptor}")
    path.write_bytes(code)
    return ctypes.CDLL(str(path), mode)


def build_kernels(scratch: Path, target: Sequence[str] = ()) -> bytes:
    """Compile our kernels for this processor, or with the compiler flags in `target`."""
    target = target or ["-march=native" if platform.machine() == "x86_64" else "-mcpu=native"]
    flags = ["-std=c++17", "-O2", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC", *target]
    output, environment = scratch / "kernels.so", os.environ | {"TMPDIR": str(scratch)}
    command = [compiler(), *flags, *map(str, _SOURCES), "-o", str(output)]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise compiler_failure(done.stderr)
    return output.read_bytes()
