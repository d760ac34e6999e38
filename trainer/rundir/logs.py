"""`metrics.jsonl` and `events.jsonl`: strict JSON lines that can be followed live."""

import json
import mmap
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.rundir.files import strict_json

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    """Yield the whole rows of a log, which may be missing, live or torn."""
    if path.exists():
        with path.open("rb") as file:
            yield from (row for line in file if (row := _parse(line)) is not None)


def _parse(line: bytes) -> Row | None:
    with suppress(ValueError):
        if line.endswith(b"\n") and isinstance(row := json.loads(line), dict):
            return row
    return None


class JsonLog:
    """Appends rows. What a full disk refuses is kept, and written when there is room again."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        self._unwritten = bytearray()
        self.cut(lambda row: True)

    def append(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._unwritten += "".join(strict_json(row) + "\n" for row in rows).encode()
        with suppress(OSError):
            while self._unwritten:
                del self._unwritten[: os.write(self._descriptor, self._unwritten)]

    def cut(self, keep: Callable[[Row], bool]) -> None:
        """Drop rows from the end, and any torn one, until one is to be kept."""
        size = os.fstat(self._descriptor).st_size
        if size:
            with mmap.mmap(self._descriptor, size, access=mmap.ACCESS_READ) as written:
                content = written[:] + self._unwritten if self._unwritten else written
                end = _end_of_kept(content, keep)
        else:
            end = _end_of_kept(self._unwritten, keep)
        del self._unwritten[max(end - size, 0) :]
        if end < size:
            os.ftruncate(self._descriptor, end)

    def sync(self) -> None:
        self.append([])
        with suppress(OSError):
            os.fsync(self._descriptor)

    def close(self) -> None:
        self.sync()
        os.close(self._descriptor)


def _end_of_kept(content: mmap.mmap | bytes | bytearray, keep: Callable[[Row], bool]) -> int:
    end = len(content)
    while end:
        start = content.rfind(b"\n", 0, end - 1) + 1
        row = _parse(bytes(content[start:end]))
        if row is not None and keep(row):
            break
        end = start
    return end


class LogFollower:
    """Reads the rows that a live log has gained, or all of them if it was cut back."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._last_line = path, 0, b""

    def new_rows(self) -> Iterator[Row]:
        with self._path.open("rb") as file:
            file.seek(self._offset - len(self._last_line))
            if file.read(len(self._last_line)) != self._last_line:
                self._offset, self._last_line = file.seek(0), b""
            size = os.fstat(file.fileno()).st_size
            for line in file:
                # Bounded, as a fast run could otherwise stay ahead of its reader for ever.
                if not line.endswith(b"\n") or self._offset >= size:
                    return
                self._offset, self._last_line = self._offset + len(line), line
                if (row := _parse(line)) and "step" in row:
                    yield row
