"""A file with a checksum in each page, so that any part of it can be read and trusted."""

import mmap
import os
import zlib
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from trainer.errors import RunError

_PAGE = 2**13
_CHECKSUM = 4
_CONTENT = _PAGE - _CHECKSUM
_LENGTH = 8
_VERIFIED_AT_ONCE = 2**22


class DamagedFileError(RunError):
    """A part of a `CheckedFile` is missing, or is not what was written."""


def paged(name: str, content: bytes) -> Iterator[bytes]:
    """The pages of a `CheckedFile`: its length and its content, filled up with zeros."""
    whole = len(content).to_bytes(_LENGTH, "little") + content
    for number, start in enumerate(range(0, len(whole), _CONTENT)):
        page = whole[start : start + _CONTENT].ljust(_CONTENT, b"\0")
        yield page + _checksum(name, number, page)


@dataclass(frozen=True, slots=True)
class CheckedFile:
    """Reads what `paged` gave. It is mapped only during a read, so it keeps no page resident."""

    name: str
    file: Path | IO[bytes]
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
            raise self._damaged(f"cannot be read ({error})") from None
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
        skipped = offset % mmap.ALLOCATIONGRANULARITY
        file = self.file
        with (
            file.open("rb", buffering=0) if isinstance(file, Path) else nullcontext(file) as opened,
            mmap.mmap(
                opened.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=offset - skipped
            ) as mapped,
        ):
            return mapped[skipped:]

    def _damaged(self, fault: str) -> DamagedFileError:
        where = os.fspath(self.file) if isinstance(self.file, Path) else "a temporary file"
        return DamagedFileError(
            f"The tokenized text in {where} {fault}. Resume the run, which tokenizes it again."
        )


def _checksum(name: str, number: int, page: bytes) -> bytes:
    # With the name and the number, so that a sound page in the wrong place is noticed too.
    return zlib.crc32(page, zlib.crc32(f"{name} {number}".encode())).to_bytes(_CHECKSUM, "little")
