"""Hand-made `.ckpt` bytes, built without the product's writer."""

import random
import struct
import zlib

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value % 128 + 128]) + varint(value // 128)


def sized(number, content):
    return bytes([number * 8 + 2]) + varint(len(content)) + content


def entry(name, dims, dtype, content, packed=False):
    numbers = [varint(size) for size in dims]
    shape = sized(1, b"".join(numbers)) if packed else b"".join(b"\x08" + n for n in numbers)
    tensor = shape + sized(2, dtype.encode()) + sized(3, content)
    return sized(1, sized(1, name.encode()) + sized(2, tensor))


def floats(*values):
    return struct.pack(f"<{len(values)}f", *values)


def trailer(crc):
    return b"crc_num" + crc.to_bytes(10, "big")


def with_crc(messages):
    return messages + trailer(zlib.crc32(messages))


def encrypted(messages, cipher, key, block_bytes=40):
    rng = random.Random(0)
    blocks = b""
    for start in range(0, len(messages), block_bytes):
        piece, iv = messages[start : start + block_bytes], rng.randbytes(16)
        if cipher == "AES-GCM":
            sealed = AESGCM(key).encrypt(iv[:12], piece, None)
            head, body = struct.pack("<I", 0x7F3A5ED8) + sealed[-16:], sealed[:-16]
        else:
            pad = 16 - len(piece) % 16
            encryptor = Cipher(algorithms.AES(key), modes.CBC(iv)).encryptor()
            head, body = struct.pack("<I", 0x7F3A5ED9), encryptor.update(piece + bytes([pad]) * pad)
        blocks += head + struct.pack("<II16sI", 24 + len(body), 16, iv, len(body)) + body
    return blocks
