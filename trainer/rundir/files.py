"""Atomic writes, which leave a file whole or as it was, and strict JSON."""

import fcntl
import json
import math
import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

_ACL = "system.posix_acl_access"


def why_unwritable(folder: Path) -> str | None:
    """Return why a folder cannot be written to, or None. It may be missing, if it can be made."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        return f"{existing} is not a directory."
    return None if os.access(existing, os.W_OK | os.X_OK) else f"{existing} cannot be written to."


def sync_directory(path: Path) -> None:
    """Flush a directory's entries to the disk, which makes a rename in it durable."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durably: bool = True) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path`, and its permissions, if the block ends well."""
    earlier = path.is_file()
    with closing(_PartialFile(path, 0o600 if earlier else 0o666)) as partial:
        if earlier:
            _copy_permissions(path, partial.descriptor)
        with os.fdopen(os.dup(partial.descriptor), "wb") as file:
            yield file
        if durably:
            os.fsync(partial.descriptor)
        partial.commit()
    if durably:
        sync_directory(path.parent)


def _copy_permissions(path: Path, descriptor: int) -> None:
    """Copy owner, mode and ACL, as far as the user and the file system allow."""
    with suppress(OSError):
        status = path.stat()
        with suppress(OSError):
            os.fchown(descriptor, -1, status.st_gid)
            os.fchown(descriptor, status.st_uid, -1)
        os.fchmod(descriptor, status.st_mode & 0o777)
        os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, strict_json(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object. Empty if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def strict_json(value: Any, indent: int | None = None) -> str:
    """Encode `value` as JSON, with null for NaN and infinity."""
    return json.dumps(finite_or_none(value), indent=indent, allow_nan=False)


def finite_or_none(value: Any) -> Any:
    """Replace NaN and infinity by None, at any depth."""
    if isinstance(value, Mapping):
        return {key: finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_LEFTOVER = re.compile(r"\..+\.[0-9]+\.partial")
_LONGEST_STEM = 56  # at 4 bytes a character, the name stays within 255


class _PartialFile:
    """The file that holds a write until it is whole, and that a kill must not leave behind.

    Where the file system allows, it has no name until then. Its writer holds a lock on it, so one
    that is named `.NAME.NUMBER.partial` and has no lock is a leftover.
    """

    def __init__(self, path: Path, mode: int) -> None:
        _remove_leftovers(path.parent)
        self._path = path
        self._name = path.with_name(f".{path.name[:_LONGEST_STEM]}.{secrets.randbits(48)}.partial")
        try:
            self.descriptor = _locked(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, mode))
        except OSError:  # NFS, for one, has no unnamed files
            self.descriptor = self._create_named(mode)

    def commit(self) -> None:
        """Rename it to its final path."""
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
