"""Locking a run directory, and staying in it even if it is moved or replaced.

The launch holds the directory open, and reaches it through `/proc/self/fd`. Its workers and their
children inherit the descriptor, so that path means the same to them all.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.errors import RunError, refuse
from trainer.rundir.paths import RunDir


@contextmanager
def locked(run: RunDir) -> Iterator[None]:
    """Create the directory and hold its lock, which the kernel frees when this process dies."""
    try:
        run.path.mkdir(parents=True, exist_ok=True)
        file = run.lock.open("a")
    except OSError as error:
        raise refuse("run_dir", f"{run.path} cannot be written to: {error.strerror}.") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise refuse(
                "run_dir", "Another train command is training this run. Stop it, or wait for it."
            ) from None
        except OSError as error:
            raise refuse("run_dir", f"Its file system cannot lock: {error.strerror}.") from None
        yield


_descriptors: dict[Path, int] = {}


@contextmanager
def holding(run: RunDir) -> Iterator[None]:
    """Keep the directory open, so that `held` can reach it."""
    try:
        _descriptors[run.path] = os.open(run.path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise refuse("run_dir", f"{run.path} cannot be opened: {error.strerror}.") from None
    try:
        yield
    finally:
        os.close(_descriptors.pop(run.path))


def held(run: RunDir) -> RunDir:
    """Return `run` with paths that go through its descriptor. A further host has none to use."""
    descriptor = _descriptors.get(run.path)
    if descriptor is None or not _link(descriptor).is_dir():
        return run
    return RunDir(_link(descriptor), known_as=run.path)


def held_descriptors() -> list[int]:
    """Return the descriptors of held directories, which a child must inherit."""
    return list(_descriptors.values())


def with_known_paths(text: str) -> str:
    """Replace descriptors' paths in a message by the paths that the user knows."""
    for path, descriptor in _descriptors.items():
        text = text.replace(str(_link(descriptor)), str(path))
    return text


def check_in_place(run: RunDir) -> None:
    """Raise `RunError` if the held directory is no longer at its path."""
    with suppress(OSError):
        if os.path.samestat(os.fstat(_descriptors[run.known_as]), run.known_as.stat()):
            return
    raise RunError(f"{run.known_as} was moved or deleted while the run was live.")


def _link(descriptor: int) -> Path:
    # The detour tells it from a path of the user's, such as a shell gives for <(command).
    return Path(f"/proc/self/fd/../fd/{descriptor}")
