"""A file with a checksum in each page, so that any part of it can be read and trusted."""

import mmap
import os
import tempfile
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.errors import RunError

RENEWED_SECONDS = 7 * 24 * 3600
"""Reading a file that is older than this renews its date, so that it is not deleted as unused."""

_PAGE = 2**13
_CHECKSUM = 4
_CONTENT = _PAGE - _CHECKSUM
_LENGTH = 8
_VERIFIED_AT_ONCE = 2**22
_HUGE_PAGE = 2**21


class DamagedFileError(RunError):
    """A part of a `CheckedFile` is missing, or is not what was written."""


def paged(name: str, content: bytes) -> Iterator[bytes]:
    """The pages of a `CheckedFile`: its length and its content, filled up with zeros."""
    whole = len(content).to_bytes(_LENGTH, "little") + content
    for number, start in enumerate(range(0, len(whole), _CONTENT)):
        page = whole[start : start + _CONTENT].ljust(_CONTENT, b"\0")
        yield page + _checksum(name, number, page)


class UnnamedFile:
    """A file that ends with the run. It stays mapped, as a worker inherits no descriptor."""

    def __init__(self, folder: Path | None) -> None:
        self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, pages: Iterable[bytes]) -> int:
        """Write at the end, and return where that was."""
        start, rest = self._file.tell(), memoryview(b"".join(pages))
        while rest:
            rest = rest[self._file.write(rest) :]
        self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return start

    def read(self, offset: int, size: int) -> bytes:
        content = self._map[offset : offset + size]
        # The kernel maps a page's neighbours too.
        first = offset - offset % _HUGE_PAGE
        self._map.madvise(mmap.MADV_DONTNEED, first, offset + size + _HUGE_PAGE - first)
        return content


@dataclass(frozen=True, slots=True)
class CheckedFile:
    """Reads what `paged` gave. It keeps no page resident, and a named one no map open."""

    name: str
    file: Path | UnnamedFile
    start: int = 0
    """Where its pages begin in `file`."""

    @property
    def size(self) -> int:
        return int.from_bytes(self.read(-_LENGTH, _LENGTH), "little")

    def read(self, offset: int, size: int) -> bytes:
        """Read a part of the content. A damaged file is removed, so that it is made again."""
        first, within = divmod(offset + _LENGTH, _CONTENT)
        count = max(1, -(-(within + size) // _CONTENT))
        try:
            mapped = self._mapped(self.start + first * _PAGE, count * _PAGE)
        except (OSError, ValueError) as error:
            raise self._damaged(f"cannot be read: {getattr(error, 'strerror', error)}") from None
        pages = [mapped[at : at + _CONTENT] for at in range(0, len(mapped), _PAGE)]
        for at, page in enumerate(pages):
            stored = mapped[at * _PAGE + _CONTENT : (at + 1) * _PAGE]
            if stored != _checksum(self.name, first + at, page):
                if isinstance(self.file, Path):
                    with suppress(OSError):
                        self.file.unlink()
                raise self._damaged("is damaged")
        return b"".join(pages)[within : within + size]

    def verify(self) -> None:
        size = self.size
        for offset in range(0, size, _VERIFIED_AT_ONCE):
            self.read(offset, min(_VERIFIED_AT_ONCE, size - offset))

    def _mapped(self, offset: int, size: int) -> bytes:
        if isinstance(self.file, UnnamedFile):
            return self.file.read(offset, size)
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        with (
            self.file.open("rb", buffering=0) as file,
            mmap.mmap(
                file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=offset - skipped
            ) as mapped,
        ):
            if os.fstat(file.fileno()).st_mtime < time.time() - RENEWED_SECONDS:
                with suppress(OSError):
                    os.utime(self.file)
            return mapped[skipped:]

    def _damaged(self, fault: str) -> DamagedFileError:
        where = os.fspath(self.file) if isinstance(self.file, Path) else "a temporary file"
        return DamagedFileError(
            f"The tokenized text in {where} {fault}. Resume the run, which tokenizes it again."
        )


def _checksum(name: str, number: int, page: bytes) -> bytes:
    # With the name and the number, so that a sound page in the wrong place is noticed too.
    return zlib.crc32(page, zlib.crc32(f"{name} {number}".encode())).to_bytes(_CHECKSUM, "little")
