"""Keeping a launch's files in the directory that it locked, whatever comes to have its path.

The launch holds the directory open, and reaches it through `/proc/self/fd`. Its workers and their
children inherit the descriptor, so that path means the same to them all.
"""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import RunError, refuse
from trainer.rundir.paths import RunDir

_descriptors: dict[Path, int] = {}


@contextlib.contextmanager
def holding(run: RunDir) -> Iterator[None]:
    try:
        _descriptors[run.path] = os.open(run.path, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise refuse("run_dir", f"{run.path} cannot be opened: {error.strerror}.") from None
    try:
        yield
    finally:
        os.close(_descriptors.pop(run.path))


def held(run: RunDir) -> RunDir:
    """`run` through its descriptor. A further host has none, and goes by the path."""
    descriptor = _descriptors.get(run.path)
    if descriptor is None or not _link(descriptor).is_dir():
        return run
    return RunDir(_link(descriptor), known_as=run.path)


def held_descriptors() -> list[int]:
    """What a child must inherit."""
    return list(_descriptors.values())


def with_known_paths(text: str) -> str:
    """For a reader, to whom a descriptor's path means nothing."""
    for path, descriptor in _descriptors.items():
        text = text.replace(str(_link(descriptor)), str(path))
    return text


def check_in_place(run: RunDir) -> None:
    with contextlib.suppress(OSError):
        if os.path.samestat(os.fstat(_descriptors[run.known_as]), run.known_as.stat()):
            return
    raise RunError(f"{run.known_as} was moved or deleted while the run was live.")


def _link(descriptor: int) -> Path:
    # The detour tells it from a path of the user's, such as a shell gives for <(command).
    return Path(f"/proc/self/fd/../fd/{descriptor}")
