"""Standard output and error, which may be closed, full, or not read for a long time."""

import contextlib
import io
import os
import select
import stat
import sys
from typing import Any, TextIO

_MOST_WAITING = 2**24
_LEFT_OUT = b"note: Lines are left out here, as the output was not read.\n"


class OutputError(OSError):
    """Standard output cannot be written."""


class _Backlog:
    """Writes what the reader will take now, and keeps the rest."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.waiting = bytearray()
        self.inlet: tuple[int, int] | None = None
        """The pipe that workers write to in place of `descriptor`."""
        mode = os.fstat(descriptor).st_mode
        if stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode):
            self.inlet = os.pipe()
            os.set_blocking(self.inlet[0], False)

    def send(self, content: bytes = b"") -> None:
        if self.inlet:
            with contextlib.suppress(BlockingIOError):
                self.waiting += os.read(self.inlet[0], 2**16)
        self.waiting += content
        try:
            while self.waiting and _has_room(self.descriptor, seconds=0):
                del self.waiting[: self._write()]
        except BlockingIOError:
            pass
        except OSError:  # no reason to lose a run
            self.waiting.clear()
        if len(self.waiting) > _MOST_WAITING:
            # The reader may have half of the first line.
            start = self.waiting.find(b"\n", 0, 2**16) + 1
            end = self.waiting.find(b"\n", -_MOST_WAITING // 2) + 1
            self.waiting[start : end or None] = _LEFT_OUT

    def _write(self) -> int:
        # Only for the moment, as the shell and other programs share the setting.
        blocking = os.get_blocking(self.descriptor)
        os.set_blocking(self.descriptor, False)
        try:
            return os.write(self.descriptor, self.waiting)
        finally:
            os.set_blocking(self.descriptor, blocking)


_backlogs: dict[int, _Backlog] = {}


class _Stream(io.FileIO):
    """A standard stream that raises only the first failure of standard output, and no other."""

    _failed = False

    def write(self, content: Any, /) -> int:
        descriptor = self.fileno()
        if backlog := _backlogs.get(descriptor):
            backlog.send(content)
        elif not self._failed:
            try:
                return os.write(descriptor, content)
            except BlockingIOError:  # the parent has made it non-blocking
                _has_room(descriptor, seconds=None)
                return 0
            except OSError as error:
                self._failed = True
                if descriptor == 1:
                    raise OutputError(error.errno, error.strerror) from None
        return len(content)


def install() -> None:
    """Replace `sys.stdout` and `sys.stderr`."""
    # The number of a closed one would go to the next file, a log perhaps. Writes still fail.
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout, sys.stderr = _text_stream(1, sys.stdout), _text_stream(2, sys.stderr)
    os.register_at_fork(after_in_child=_leave_backlogs)


def _text_stream(descriptor: int, former: TextIO | None) -> TextIO:
    return io.TextIOWrapper(
        io.BufferedWriter(_Stream(descriptor, "w", closefd=False)),
        encoding=former.encoding if former else "utf-8",
        errors="backslashreplace",  # a name that the locale cannot spell must not end a run
        line_buffering=True,
    )


def stop_waiting() -> None:
    """Make writes buffer what the reader does not take, so that none blocks or fails."""
    if isinstance(getattr(getattr(sys.stdout, "buffer", None), "raw", None), _Stream):
        _backlogs[1] = _Backlog(1)
        _backlogs[2] = _backlogs[1] if os.path.sameopenfile(1, 2) else _Backlog(2)


def send_waiting() -> None:
    """Write as much of the buffered output as the readers will take now."""
    for backlog in _backlogs.values():
        backlog.send()


def catch_up(patience: float | None) -> None:
    """Wait for the readers to take the rest, but no more than `patience` seconds at a time."""
    for backlog in dict.fromkeys(_backlogs.values()):
        backlog.send()
        while backlog.waiting and _has_room(backlog.descriptor, patience):
            backlog.send()


def _leave_backlogs() -> None:
    """Point a fork's output at its parent's buffers, so that printing stalls no worker."""
    for descriptor, backlog in _backlogs.items():
        if backlog.inlet:
            os.dup2(backlog.inlet[1], descriptor)
    _backlogs.clear()


def _has_room(descriptor: int, seconds: float | None) -> bool:
    """Wait until the descriptor is writable. Also true if a write would fail."""
    return bool(select.select([], [descriptor], [], seconds)[1])
