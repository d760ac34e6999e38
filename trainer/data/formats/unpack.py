"""Opens a file that may be compressed, and turns its faults into refusals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from io import BufferedReader
from pathlib import Path
from typing import IO

from xopen import xopen

from trainer.errors import InputError, refuse
from trainer.wording import printable

PACKED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")


Decrypt = Callable[[BufferedReader, Path], IO[bytes] | None]
"""Gives the contents of an open file, or None if it is not encrypted."""
_decrypt = ContextVar[Decrypt | None]("decrypt", default=None)


@contextmanager
def decrypting(decrypt: Decrypt | None) -> Iterator[None]:
    """Let files that are opened in this block be encrypted."""
    token = _decrypt.set(decrypt)
    try:
        yield
    finally:
        _decrypt.reset(token)


def unpacked_name(name: str) -> str:
    """A file's name, without the suffix of its compression."""
    return name.rpartition(".")[0] if name.lower().endswith(PACKED_SUFFIXES) else name


@contextmanager
def open_unpacked(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that may be compressed. Its contents tell: browsers unpack and keep the name."""
    # By descriptor, as xopen would go by a name. Without threads, as the supervisor forks.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        decrypted = decrypt(file, path) if (decrypt := _decrypt.get()) else None
        with decrypted or xopen(file, "rb", threads=0) as stream:
            yield stream


def is_packed(path: Path) -> bool:
    with open_unpacked(path) as stream, path.open("rb") as file:
        return stream.read(8) != file.read(8)


@contextmanager
def reading(subject: str, name: str = "The file") -> Iterator[None]:
    """Turns what a missing or damaged file raises into a refusal."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each decompressor and parser has classes of its own
        reason = printable(str(getattr(error, "strerror", None) or error)).rstrip(".")
        raise refuse(subject, f"{name} cannot be read: {reason}.") from None
