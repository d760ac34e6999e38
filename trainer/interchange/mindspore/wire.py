"""The part of Protocol Buffers that a `.ckpt` uses.

The protobuf library stops at 2 GiB, copies every field and skips those it does not know. Here a
field is a view of the file, and the caller sees all of them.
"""

from collections.abc import Iterator

from trainer.checkpoint.format.damage import Damaged

_VARINT, _SIZED = 0, 2
_MAX_VARINT_BYTES = 10


class Malformed(Damaged):
    """The bytes break the format. The message is a clause: "a field runs past the end"."""


def read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    """The number at `offset`, and the offset after it."""
    value = 0
    for index, byte in enumerate(data[offset : offset + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, offset + index + 1
    raise Malformed("a number is cut short or too long")


def read_packed(data: memoryview) -> Iterator[int]:
    offset = 0
    while offset < len(data):
        value, offset = read_varint(data, offset)
        yield value


def read_fields(message: memoryview) -> Iterator[tuple[int, int | memoryview]]:
    """Each field's number, with its integer or its bytes."""
    offset = 0
    while offset < len(message):
        tag, offset = read_varint(message, offset)
        number, kind = tag >> 3, tag & 7
        if kind not in (_VARINT, _SIZED):
            raise Malformed(f"a field has the wire type {kind}, which the format does not use")
        value, offset = read_varint(message, offset)
        if kind == _VARINT:
            yield number, value
            continue
        left = len(message) - offset
        if value > left:
            raise Malformed(f"it is cut short, with {left:,} bytes left for a field of {value:,}")
        yield number, message[offset : offset + value]
        offset += value


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def integer_field(number: int, value: int) -> bytes:
    return varint(number << 3 | _VARINT) + varint(value)


def field_header(number: int, size: int) -> bytes:
    """What comes before a field's `size` bytes."""
    return varint(number << 3 | _SIZED) + varint(size)


def bytes_field(number: int, value: bytes) -> bytes:
    return field_header(number, len(value)) + value
