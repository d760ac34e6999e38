"""From a file, however it was saved, to UTF-8 in which every line ends with a line feed."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import zlib
from collections.abc import Callable
from pathlib import Path

from trainer.errors import InputError, did_you_mean, refuse

MAX_BYTES = 2**30

_COMPRESSED: dict[tuple[bytes, ...], Callable[[io.BytesIO], io.BufferedIOBase]] = {
    (b"\x1f\x8b",): gzip.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
    (b"\xfd7zXZ\x00",): lzma.open,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"PAR1\x15": "a Parquet file",
}
# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_utf8(path: Path, key: str, notices: list[str]) -> bytes:
    """The file's text. `key` is the config key that names the file."""
    data = _read(path, key)
    for magic, what in _OTHER_FORMATS.items():
        if data.startswith(magic):
            raise refuse(key, f"{path} is {what}. Save the table as CSV or TSV.")
    data = _to_utf8(data, path, notices)
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    if (offset := data.find(b"\0")) >= 0:
        raise refuse_at(path, data, offset, "This is not text: it holds a NUL byte.")
    return data if data.endswith(b"\n") else data + b"\n"


def refuse_at(path: Path, data: bytes, offset: int, reason: str) -> InputError:
    line = data.count(b"\n", 0, offset) + 1
    return refuse(f"{path}, line {line}", reason)


def _read(path: Path, key: str) -> bytes:
    too_large = refuse(key, f"{path} holds more than {MAX_BYTES:,} bytes, the limit for a table.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large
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
    if len(data) > MAX_BYTES:
        raise too_large
    return data


def _read_to_limit(file: io.BufferedIOBase) -> bytes:
    """Stops soon after the limit: a pipe or a packed file does not tell its size."""
    data = io.BytesIO()
    while data.tell() <= MAX_BYTES and (block := file.read(2**22)):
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
    try:
        return data.decode(encoding or "utf-8").encode()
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


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    for encoding, high_bytes in (("utf-16-le", data[1:200:2]), ("utf-16-be", data[0:200:2])):
        if high_bytes.count(0) > len(high_bytes) / 2:
            return encoding
    return None
