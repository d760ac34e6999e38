"""Keeps compiled libraries between runs. The state of the cache decides only how long one takes."""

import contextlib
import hashlib
import os
import platform
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock

from trainer.engine.kernels.toolchain import build_with_retries, compiler
from trainer.rundir.files import replacing
from trainer.rundir.paths import cache_directory

_CACHED_LIBRARIES = 200


def cached_library(name: str, facts: object, build: Callable[[Path], bytes]) -> bytes:
    """Return what `build` makes, from the cache if it has it.

    The key is `facts`, this package's source, and the kind of machine.
    """
    fingerprint = digest(repr([facts, _surroundings()]).encode())
    key = f"{name}_{fingerprint}"
    if code := _read(key):
        return code
    # One process compiles; the other workers, and other runs, wait for its result. Entries share
    # a few locks, so that none need ever be removed while another process holds it.
    with _locked(f"{name}_{fingerprint[:2]}.lock"):
        if code := _read(key):
            return code
        damaged = list(_entries(key))
        _require_compiler(damaged)
        code = build_with_retries(build)
        for library in damaged:
            with contextlib.suppress(OSError):
                library.unlink()
        _keep(key, code)
    return code


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _require_compiler(damaged: Sequence[Path]) -> None:
    try:
        compiler()
    except FileNotFoundError as error:
        if damaged:
            raise OSError(f"{damaged[0]} is damaged, and {error} to build it again") from None
        raise


def _folders(create: bool = False) -> Iterator[Path]:
    """The cache, and then a folder for what it cannot take."""
    yield cache_directory("compiled")
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir(), f"train-compiled-{os.getuid()}")
        if create:
            spare.mkdir(mode=0o700, exist_ok=True)
        # Anyone could have made it, and what it holds is run.
        if (status := spare.lstat()).st_uid == os.getuid() and not status.st_mode & 0o077:
            yield spare


def _entries(key: str) -> Iterator[Path]:
    for folder in _folders():
        with contextlib.suppress(OSError):
            yield from folder.glob(f"{key}-*.so")


def _read(key: str) -> bytes | None:
    for library in _entries(key):
        with contextlib.suppress(OSError):
            # Loading a damaged library would crash, or compute something else.
            if library.stem == f"{key}-{digest(code := library.read_bytes())}":
                with contextlib.suppress(OSError):
                    os.utime(library)
                return code
    return None


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    """Hold a file lock if one can be had. Without one, each process builds for itself."""
    with contextlib.ExitStack() as stack:
        for folder in _folders(create=True):
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / name))
                break
        yield


def _keep(key: str, code: bytes) -> None:
    """Store a library in the first folder that takes it, if any does."""
    for folder in _folders(create=True):
        with contextlib.suppress(OSError):
            with replacing(folder / f"{key}-{digest(code)}.so") as file:
                file.write(code)
            _remove_least_used(folder)
            return


def _remove_least_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another process is at it too
        for old in sorted(folder.glob("*.so"), key=os.path.getmtime)[:-_CACHED_LIBRARIES]:
            old.unlink()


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
