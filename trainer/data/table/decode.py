"""From a file to its bytes, and from those to UTF-8 in which each line ends with a line feed."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainer.errors import InputError, did_you_mean, refuse

MAX_BYTES = 2**30

_COMPRESSED: dict[tuple[bytes, ...], Callable[[io.BytesIO], io.BufferedIOBase]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
}
_BLOCK = 2**22
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def check_bytes(size: int, path: Path, key: str) -> None:
    if size > MAX_BYTES:
        raise refuse(key, f"{path} holds more than {MAX_BYTES:,} bytes, the limit for a table.")


def read_utf8(path: Path, key: str, notices: list[str]) -> bytes:
    """The text of the file that config `key` names."""
    return to_text(read_bytes(path, key), path, notices)


def to_text(data: bytes, path: Path, notices: list[str]) -> bytes:
    data = _to_utf8(data, path, notices)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (offset := data.find(b"\0")) >= 0:
        raise refuse_at(path, data, offset, "This is not text: it holds a NUL byte.")
    return data if data.endswith(b"\n") else data + b"\n"


def refuse_at(path: Path, data: bytes, offset: int, reason: str) -> InputError:
    line = data.count(b"\n", 0, offset) + 1
    return refuse(f"{path}, line {line}", reason)


def read_bytes(path: Path, key: str) -> bytes:
    """The file's contents, unpacked. `key` is the config key that names the file."""
    try:
        check_bytes(path.stat().st_size, path, key)
        with path.open("rb") as file:
            data = _read_to_limit(file)
        for magic, unpack in _COMPRESSED.items():
            if data.startswith(magic):
                data = _read_to_limit(unpack(io.BytesIO(data)))
    except FileNotFoundError:
        raise refuse(key, f"There is no file {path}.{_near_file(path)}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or error
        raise refuse(key, f"{path} cannot be read: {reason}.") from None
    check_bytes(len(data), path, key)
    return data


def _read_to_limit(file: io.BufferedIOBase) -> bytes:
    """Stops soon after the limit: a pipe or a packed file does not tell its size."""
    data = io.BytesIO()
    while data.tell() <= MAX_BYTES and (block := file.read(_BLOCK)):
        data.write(block)
    return data.getvalue()


def _near_file(path: Path) -> str:
    if not os.access(path.parent, os.R_OK):
        return ""
    return did_you_mean(path.name, (sibling.name for sibling in path.parent.iterdir()))


def _to_utf8(data: bytes, path: Path, notices: list[str]) -> bytes:
    encoding = _evident_encoding(data)
    if encoding is None and data.isascii():
        return data
    with suppress(UnicodeDecodeError):
        return _transcoded(data, encoding or "utf-8")
    try:
        return data.decode(encoding or "utf-8").encode()  # at once, for the offset of the fault
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding or "utf-8", "replace").encode()
    # A file that is partly valid UTF-8 is damaged, not in another encoding.
    if encoding is None and data.decode(errors="ignore").isascii():
        text = data.decode("cp1252", "replace")
        if "\N{REPLACEMENT CHARACTER}" not in text:
            notices.append(f"{path.name} is not UTF-8, and was read as Windows-1252.")
            return text.encode()
    reason = "The text is damaged here, or in an unknown encoding. Save the file as UTF-8."
    raise refuse_at(path, before, len(before), reason)


def _transcoded(data: bytes, encoding: str) -> bytes:
    """By blocks: as one `str`, the text could take four bytes for each character."""
    blocks = (data[at : at + _BLOCK] for at in range(0, len(data), _BLOCK))
    result = io.BytesIO()
    for text in codecs.iterdecode(blocks, encoding):
        if encoding != "utf-8":
            result.write(text.encode())
    return data if encoding == "utf-8" else result.getvalue()


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    for encoding, high_bytes in (("utf-16-le", data[1:200:2]), ("utf-16-be", data[0:200:2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    return None
