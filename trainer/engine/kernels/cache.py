"""Compiled libraries, kept between runs."""

import contextlib
import hashlib
import os
import platform
import shutil
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from trainer.rundir.cache import cache_directory
from trainer.rundir.files import replacing

_CACHED_LIBRARIES = 200


def cached_library(name: str, facts: object, build: Callable[[], bytes]) -> Path:
    """What `build` made for these `facts`, with this package's source, on such a machine."""
    folder = _folder()
    key = f"{name}_{digest(repr([facts, _surroundings()]).encode())}"
    # One process compiles; the other workers, and other runs, wait for its result.
    with FileLock(folder / f"{key}.lock"):
        for library in folder.glob(f"{key}-*.so"):
            # Loading a damaged library would crash, or compute something else.
            if library.stem == f"{key}-{digest(library.read_bytes())}":
                library.touch()
                return library
            library.unlink()
        code = build()
        library = folder / f"{key}-{digest(code)}.so"
        with replacing(library) as file:
            file.write(code)
    with contextlib.suppress(FileNotFoundError):  # another process is at it too
        for old in sorted(folder.glob("*.so"), key=os.path.getmtime)[:-_CACHED_LIBRARIES]:
            old.unlink()
            (folder / f"{old.stem.partition('-')[0]}.lock").unlink()
    return library


def compiler() -> str:
    name = os.environ.get("CXX", "g++")
    if shutil.which(name) is None:
        raise FileNotFoundError(f"no C++ compiler ({name}) is installed")
    return name


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _folder() -> Path:
    folder = cache_directory("compiled")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise OSError(f"{folder} cannot be written to; set TRAIN_CACHE to a folder that can")
    return folder


@cache
def _surroundings() -> list[object]:
    sources = sorted(path for path in Path(__file__).parent.glob("[!.]*.*"))
    return [
        digest(b"".join(path.read_bytes() for path in sources)),
        torch.__version__,
        platform.libc_ver(),
        # A library is built for this very processor, and a home may be shared between hosts.
        sorted(torch.cpu.get_capabilities().items()),
        torch.backends.cpu.get_cpu_capability(),
    ]
