"""The file that holds a write until it is whole, and that a kill must not leave behind.

Where the file system allows, it has no name until then. Its writer holds a lock on it, so one that
is named `.NAME.NUMBER.partial` and has no lock is a leftover.
"""

import fcntl
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

_LEFTOVER = re.compile(r"\..+\.[0-9]+\.partial")
_LONGEST_STEM = 56  # at 4 bytes a character, the name stays within 255


class Partial:
    def __init__(self, path: Path, mode: int) -> None:
        _remove_leftovers(path.parent)
        self._path = path
        self._name = path.with_name(f".{path.name[:_LONGEST_STEM]}.{secrets.randbits(48)}.partial")
        try:
            self.descriptor = _locked(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode))
        except OSError:  # NFS, for one, has no unnamed files
            self.descriptor = self._create_named(mode)

    def commit(self) -> None:
        """Put it in the place of `path`."""
        if not self._name.exists():
            # Python follows the link only if it is given a directory, though this path needs none.
            os.link(f"/proc/self/fd/{self.descriptor}", self._name, src_dir_fd=self.descriptor)
        self._name.replace(self._path)

    def close(self) -> None:
        try:
            self._name.unlink(missing_ok=True)
        finally:
            os.close(self.descriptor)

    def _create_named(self, mode: int) -> int:
        while True:
            descriptor = _locked(os.open(self._name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode))
            if self._name.exists():
                return descriptor
            os.close(descriptor)  # taken for a leftover, in the moment before it was locked


def _locked(descriptor: int) -> int:
    with suppress(OSError):  # where there are no locks, nothing is removed either
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


def _remove_leftovers(folder: Path) -> None:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if _LEFTOVER.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with suppress(OSError), (leftover := Path(entry)).open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    leftover.unlink()
