"""The error for damaged files, which is kept apart from a passing failure to read them."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trainer.errors import RunError

# What Linux file systems answer for bad sectors, failed checksums and broken structures.
_MEDIA_ERRORS = {errno.EIO, errno.EBADMSG, errno.EUCLEAN}


class Damaged(RunError):
    """Stored bytes are not the ones that were written. The message names the file."""


@contextmanager
def open_stored(path: Path) -> Iterator[BinaryIO]:
    """Open a checkpoint's file, refusing a link, which could lead anywhere, or an endless pipe."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise Damaged(f"{path.name} is not a regular file")
        with os.fdopen(descriptor, "rb") as file:
            yield file
    except (FileNotFoundError, NotADirectoryError):
        raise Damaged(f"{path.name} is missing") from None
    except OSError as error:
        if error.errno == errno.ELOOP:
            raise Damaged(f"{path.name} is a symbolic link") from None
        if error.errno in _MEDIA_ERRORS:
            raise Damaged(f"{path.name} cannot be read ({error.strerror})") from None
        raise RunError(f"{path} cannot be read: {error.strerror}.") from None
