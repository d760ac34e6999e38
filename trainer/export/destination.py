"""Writing `output=`: a file whole or not at all, and a pipe or a device as a stream."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trainer.errors import RunError, refuse
from trainer.rundir.files import replacing

KEY = "output"
_STORAGE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO}
_MOST_LINKS = 40  # as many as Linux follows


def is_stream(output: Path) -> bool:
    """Whether it is written in place: a pipe, a device, or a descriptor such as `/dev/stdout`."""
    special = output.exists() and not (output.is_file() or output.is_dir())
    return special or descriptor_of(output) is not None


def descriptor_of(output: Path) -> int | None:
    """Find the descriptor of this process to which `output` leads."""
    descriptors = Path("/proc/self/fd").resolve()
    for _ in range(_MOST_LINKS):
        if not output.is_symlink():
            return None
        if output.parent.resolve() == descriptors:
            return int(output.name)
        output = output.parent / output.readlink()
    raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))


@contextmanager
def creating(output: Path) -> Iterator[BinaryIO]:
    """Open the output for writing. A symbolic link stays, and its target is written."""
    with writing(output):
        if is_stream(output):
            # Opened anew, a descriptor's file would lose what `>>` is to add to.
            descriptor = descriptor_of(output)
            stream = os.open(output, os.O_WRONLY) if descriptor is None else os.dup(descriptor)
            with os.fdopen(stream, "wb") as file:
                yield file
        else:
            target = output.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            with replacing(target) as file:
                yield file


@contextmanager
def writing(output: Path) -> Iterator[None]:
    """Turns an `OSError` into one that the user can read."""
    try:
        yield
    except BrokenPipeError:
        raise RunError(f"{output} was closed by its reader before the end.") from None
    except OSError as error:
        if error.errno in _STORAGE_ERRORS:
            raise RunError(f"{output} could not be written: {error.strerror}.") from None
        raise refuse(KEY, f"It cannot be written: {error.strerror}.") from None
