"""From a file to its bytes, and from those to UTF-8 in which each line ends with a line feed."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
from charset_normalizer import from_bytes

from trainer.data.formats.unpack import open_unpacked, reading
from trainer.data.memory import available_memory, check_memory
from trainer.errors import InputError, did_you_mean, refuse

_BLOCK = 2**22
_NOT_TEXT = "This is not text: it holds a NUL byte."
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_UNMARKED = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# The library's default is for prose, and rejects Windows-1252 tables that are full of signs.
_MOST_MESS = 0.8
_UTF8_SEQUENCE = re.compile(
    rb"[\xc2-\xf4](?:(?<=[\xc2-\xdf])|(?<=[\xe0-\xef])[\x80-\xbf]|[\x80-\xbf]{2})[\x80-\xbf]"
)


def unpacked_blocks(path: Path, key: str) -> Iterator[bytes]:
    """The contents of the file that config `key` names."""
    require_file(path, key)
    with reading(key, str(path)), open_unpacked(path) as stream:
        while block := stream.read(_BLOCK):
            yield block


def require_file(path: Path, key: str) -> None:
    with reading(key, str(path)):
        if not path.exists():
            raise refuse(key, f"There is no file {path}.{_near_file(path)}")


def check_bytes(size: int, most: int, what: str, path: Path, key: str) -> None:
    if size > most:
        raise refuse(key, f"{path} holds more than {most:,} bytes, the limit for {what}.")


def read_bytes(path: Path, key: str, most: int, what: str) -> bytes:
    """The file's contents, unpacked. `most` bytes are the limit for `what`, such as "a table"."""
    data, size = io.BytesIO(), 0
    room = available_memory()[0] // 3  # whatever is made of the bytes takes twice as much again
    for block in unpacked_blocks(path, key):
        size += len(block)
        check_bytes(size, most, what, path, key)
        if size <= room:  # beyond it they are only counted, to tell which limit they pass
            data.write(block)
    if size > room:
        del data
        check_memory(3 * size, path, key)
        raise MemoryError
    return data.getvalue()


def to_text(data: bytes, path: Path, key: str, encoding: str | None, notices: list[str]) -> bytes:
    """Convert text to UTF-8 with line feeds. `encoding` is that of `data.encoding`."""
    encoding = _encoding(data, _is_utf8(data), path, key, encoding, notices)
    if encoding or b"\r" in data or data.startswith(codecs.BOM_UTF8):
        data = _transcoded(data, codecs.lookup(encoding or "utf-8").name, path)
    if (offset := data.find(b"\0")) >= 0:
        raise refuse_at(path, data, offset, _NOT_TEXT)
    return data if data.endswith(b"\n") else data + b"\n"


def to_text_blocks(
    blocks: Iterator[bytes], path: Path, key: str, encoding: str | None, notices: list[str]
) -> Iterator[bytes]:
    """As `to_text`, for a file of any size. Its first block tells the encoding."""
    first, second = next(blocks), next(blocks, None)
    if second is None:
        yield to_text(first, path, key, encoding, notices)
        return
    utf8 = _is_utf8(first.rstrip(bytes(range(128, 256))))  # it may end inside a character
    name = codecs.lookup(_encoding(first, utf8, path, key, encoding, notices) or "utf-8").name
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    line, text, last = 1, b"", b""
    for block in chain([first, second], blocks, [b""]):
        try:
            text = decoder.decode(block, final=not block).encode()
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(name, "replace")
            raise _not_encoded(path, line + before.count("\n"), name) from None
        if (offset := text.find(b"\0")) >= 0:
            line += text.count(b"\n", 0, offset)
            raise refuse(f"{path}, line {line}", _NOT_TEXT)
        yield text if last else text.removeprefix(codecs.BOM_UTF8)
        line, last = line + text.count(b"\n"), text[-1:] or last
    if last != b"\n":
        yield b"\n"


def _encoding(
    data: bytes, utf8: bool, path: Path, key: str, encoding: str | None, notices: list[str]
) -> str | None:
    """The encoding to read `data` in, or None for UTF-8. `utf8` is whether it is valid as that."""
    utf8 = utf8 and b"\0" not in data
    if not utf8 and not encoding:
        check_memory(5 * len(data), path, key)
        if (encoding := _detected(data)) == "cp1252":
            notices.append(f"{path.name} was read as Windows-1252; data.encoding sets another.")
    elif utf8 and encoding and not data.isascii() and codecs.lookup(encoding).name != "utf-8":
        # A run's later files need not be saved as its first was, and no other text is valid UTF-8.
        notices.append(f"{path.name} is UTF-8, so data.encoding does not apply to it.")
        encoding = None
    return encoding


def refuse_at(path: Path, data: bytes, offset: int, reason: str) -> InputError:
    """Make an error that names the line of a byte offset."""
    line = data.count(b"\n", 0, offset) + 1
    return refuse(f"{path}, line {line}", reason)


def _near_file(path: Path) -> str:
    if not os.access(path.parent, os.R_OK):
        return ""
    return did_you_mean(path.name, (sibling.name for sibling in path.parent.iterdir()))


def _detected(data: bytes) -> str:
    """Guess the encoding of text that is not UTF-8. If none fits, UTF-8 will name the place."""
    # In UTF-16 and UTF-32 a line end holds a NUL. Without one, any bytes would pass for Chinese.
    candidates = _ENCODINGS + _UNMARKED if b"\0" in data else _ENCODINGS
    found = from_bytes(data, threshold=_MOST_MESS, cp_isolation=candidates).best()
    if not found or (found.encoding == "cp1252" and _UTF8_SEQUENCE.search(data)):
        return "utf_8"  # a file that is partly UTF-8 is damaged
    return found.encoding


def _is_utf8(data: bytes) -> bool:
    """Validate UTF-8 without a copy: a `str` could take four bytes for each character."""
    offsets = pa.py_buffer(np.array([0, len(data)], dtype=np.int64))
    try:
        pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(data)).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _transcoded(data: bytes, encoding: str, path: Path) -> bytes:
    source, result = io.BytesIO(data), io.BytesIO()
    text = io.TextIOWrapper(source, encoding)
    try:
        result.write(text.read(1).removeprefix("\ufeff").encode())
        while block := text.read(_BLOCK):
            result.write(block.encode())
    except UnicodeDecodeError as error:
        offset = max(0, source.tell() - len(error.object) + error.start)
        before = io.TextIOWrapper(io.BytesIO(data[:offset]), encoding, "replace")
        line = 1 + sum(line.endswith("\n") for line in before)
        raise _not_encoded(path, line, encoding) from None
    except UnicodeError as error:
        raise refuse("data.encoding", f"{path} is not {encoding}: {error}.") from None
    return result.getvalue()


def _not_encoded(path: Path, line: int, encoding: str) -> InputError:
    return refuse(
        f"{path}, line {line}",
        f"The text is damaged here, or is not {encoding.upper()}. Save the file as UTF-8, or "
        "name its encoding: data.encoding=cp1251, for example.",
    )
