"""Keeps token files between launches, and remembers which of them a shard gave."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trainer.data.cache import is_confidential, remove_unused
from trainer.data.corpus.checked_file import (
    RENEWED_SECONDS,
    CheckedFile,
    DamagedFileError,
    UnnamedFile,
    paged,
)
from trainer.errors import refuse
from trainer.rundir.paths import cache_directory

Stamp = list[int] | None

_FORMAT = 1
"""Raise it whenever the same files and settings are tokenized to other bytes."""
_SETTLED_SECONDS = 2


def name_of(*facts: object) -> str:
    """The name of an entry that depends on `facts` alone."""
    return hashlib.sha256(repr((_FORMAT, facts)).encode()).hexdigest()[:32]


def stamp_of(path: Path) -> Stamp:
    """What changes whenever a file does. None for one so new that its clock might not show it."""
    with suppress(OSError):
        status = path.stat()
        if status.st_ctime < time.time() - _SETTLED_SECONDS:
            return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


class TokenCache:
    """Files by name in the cache's folder.

    What cannot be written there, or is confidential, goes to a file with no name that ends with
    the run.
    """

    def __init__(self, notices: list[str]) -> None:
        self._directory = cache_directory("tokens")
        self._notices = notices
        self._confidential = is_confidential()
        self._unnamed: UnnamedFile | None = None
        self._tidied = False
        with suppress(OSError):
            self._directory.mkdir(parents=True, exist_ok=True)

    @contextmanager
    def turn(self, name: str, on_wait: Callable[[], None]) -> Iterator[None]:
        """Have launches with the same `name` work one after the other, so that only one works."""
        lock = FileLock(self._directory / f"{name}.lock")
        with suppress(OSError):  # Without the lock, work is only done twice.
            try:
                if not self._confidential:
                    lock.acquire(blocking=False)
            except Timeout:
                on_wait()
                lock.acquire()
        try:
            yield
        finally:
            lock.release()

    def find(self, name: str, stamp: Stamp = None) -> CheckedFile | None:
        """A sound entry. It is read through, unless it still has the `stamp` of a recent check."""
        if self._confidential:
            return None
        entry = CheckedFile(name, path := self._path(name))
        try:
            stale = path.stat().st_mtime < time.time() - RENEWED_SECONDS
            if stale or stamp is None or stamp != stamp_of(path):
                entry.verify()
        except (OSError, DamagedFileError):
            return None
        return entry

    def store(self, name: str, content: bytes) -> CheckedFile:
        if not self._confidential:
            try:
                return self._write(name, content)
            except OSError as error:
                self._notices.append(
                    f"The tokens cannot be kept in {self._directory}: {error.strerror}. Each "
                    "launch makes them anew, unless TRAIN_CACHE names a folder with room for them."
                )
        return self._append_unnamed(name, content)

    def recall(self, name: str) -> Any:
        """What `remember` was given, or None."""
        entry = self.find(name)
        return entry and json.loads(entry.read(0, entry.size))

    def remember(self, name: str, facts: Any) -> None:
        if not self._confidential:
            with suppress(OSError):
                self._write(name, json.dumps(facts).encode())

    def stamps(self, names: Sequence[str]) -> list[Stamp]:
        return [stamp_of(self._path(name)) for name in names]

    def _path(self, name: str) -> Path:
        return self._directory / name[:2] / f"{name}.bin"

    def _write(self, name: str, content: bytes) -> CheckedFile:
        path = self._path(name)
        if not self._tidied:
            self._tidied = True
            remove_unused(self._directory)
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(f"{name}-{os.urandom(4).hex()}.partial")
        try:
            # Not synced: what a power cut leaves of it fails its checksums.
            with partial.open("wb") as file:
                file.writelines(paged(name, content))
            return CheckedFile(name, partial.replace(path))
        finally:
            partial.unlink(missing_ok=True)

    def _append_unnamed(self, name: str, content: bytes) -> CheckedFile:
        # The cache's disk is meant for data of this size, and a temporary folder may be memory.
        roomy = self._confidential and os.access(self._directory, os.W_OK | os.X_OK)
        folder = self._directory if roomy else None
        try:
            self._unnamed = self._unnamed or UnnamedFile(folder)
            start = self._unnamed.append(paged(name, content))
        except OSError as error:
            raise refuse(
                "TRAIN_CACHE",
                f"The tokens cannot be kept in {self._directory}, or in a temporary file: "
                f"{error.strerror}. Set TRAIN_CACHE to a folder that has room for them.",
            ) from None
        return CheckedFile(name, self._unnamed, start)
