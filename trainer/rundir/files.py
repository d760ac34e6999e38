"""Writes that leave a file whole or as it was, and reading what they wrote."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from trainer.rundir.partial import Partial

_ACL = "system.posix_acl_access"


def why_unwritable(folder: Path) -> str | None:
    """Why a folder cannot be written to. It may be missing, if it can be made."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        return f"{existing} is not a directory."
    return None if os.access(existing, os.W_OK | os.X_OK) else f"{existing} cannot be written to."


def sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, durably: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path`, and its permissions, if the block ends well."""
    earlier = path.is_file()
    with closing(Partial(path, 0o600 if earlier else 0o666)) as partial:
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
    """As far as the user and the file system allow."""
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
    """Empty if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(finite_or_none(value), indent=indent, allow_nan=False)


def finite_or_none(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: finite_or_none(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite_or_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
