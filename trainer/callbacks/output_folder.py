"""A folder for a monitor's files."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.rundir.files import replacing


class OutputFolder:
    """Writes files, and reports the first failure instead of failing the run."""

    def __init__(self, folder: Path, callback: str, emit: Callable[..., None]) -> None:
        self.folder = folder
        self._callback = callback
        self._emit = emit
        self._told = False
        # Only now: later it could bring back a run directory that was moved away.
        with self._trying(folder):
            folder.mkdir(parents=True, exist_ok=True)

    def make_folder(self, name: str) -> None:
        with self._trying(self.folder / name):
            (self.folder / name).mkdir(exist_ok=True)

    def replace(self, name: str, content: bytes) -> bool:
        """Replace a file atomically, but without a sync, which would hold up the run."""
        path = self.folder / name
        with self._trying(path):
            with replacing(path, durably=False) as file:
                file.write(content)
            return True
        return False

    def append(self, name: str, content: bytes) -> None:
        """Append all of `content` or none, so that no line is torn."""
        path = self.folder / name
        with self._trying(path), path.open("ab", buffering=0) as file:
            size, rest = file.tell(), memoryview(content)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise

    def remove(self, pattern: str) -> None:
        with self._trying(self.folder):
            for path in self.folder.glob(pattern):
                path.unlink(missing_ok=True)

    def warn(self, reason: str) -> None:
        """Report a failure, if it is the first."""
        if not self._told:
            self._told = True
            message = f"callbacks.{self._callback}: {reason}. The run goes on."
            self._emit("callback_failed", callback=self._callback, reason=reason, message=message)

    @contextlib.contextmanager
    def _trying(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.warn(f"{path} cannot be written ({error.strerror})")
