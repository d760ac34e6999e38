"""The encrypted form of a `.ckpt`: blocks that are each encrypted alone."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import padding
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from trainer.errors import refuse
from trainer.interchange.mindspore.format import CRC_BYTES, CRC_MARK
from trainer.interchange.mindspore.wire import Malformed

GCM, CBC, SM4 = "AES-GCM", "AES-CBC", "SM4-CBC"
_MAGICS = {b"\xd8\x5e\x3a\x7f": GCM, b"\xd9\x5e\x3a\x7f": CBC, b"\xda\x5e\x3a\x7f": SM4}

# Magic, tag (GCM only), length of the rest, IV length, IV, ciphertext length.
_HEADERS = {GCM: struct.Struct("<4s16sII16sI"), CBC: struct.Struct("<4s0sII16sI")}
_IV_BYTES = 16
_GCM_NONCE_BYTES = 12
_FRAMING_BYTES = 4 + _IV_BYTES + 4
_KEY_BYTES = (16, 24, 32)
_MAX_KEY_FILE_BYTES = 256
_MAX_BLOCKS = 100_000  # 6 TiB, at MindSpore's 64 MiB a block

# MindSpore ends a file with this when it is asked for a key and a CRC together.
_EMPTY_TRAILER = CRC_MARK + bytes(CRC_BYTES)


class KeyMismatch(Exception):
    """The key is wrong, or the file is damaged in a way that looks the same."""


@dataclass(frozen=True)
class _Block:
    tag: bytes
    iv: bytes
    ciphertext: memoryview


def cipher_of(head: bytes) -> str | None:
    """The cipher of a file that starts with `head`."""
    return _MAGICS.get(head[:4])


def read_keys(key_file: str, subject: str) -> list[bytes]:
    """Read each key that the file can mean: 32 hex digits are 16 bytes, and also 32 raw ones."""
    try:
        with Path(key_file).open("rb") as file:
            content = file.read(_MAX_KEY_FILE_BYTES)
    except OSError as error:
        raise refuse(subject, f"Cannot read {key_file}: {error.strerror}.") from None
    readings = [content, content.removesuffix(b"\n"), content.removesuffix(b"\r\n")]
    if re.fullmatch(rb"([0-9a-fA-F]{2})+", content.strip()):
        readings.insert(0, bytes.fromhex(content.decode()))
    keys = [key for key in dict.fromkeys(readings) if len(key) in _KEY_BYTES]
    if not keys:
        raise refuse(subject, f"{key_file} must hold 16, 24 or 32 bytes, raw or in hex.")
    return keys


def decrypt(data: memoryview, cipher: str, key: bytes) -> memoryview:
    plain = bytearray()
    for number, block in enumerate(list(_blocks(data, cipher)), start=1):
        try:
            plain += _decrypt_gcm(block, key) if cipher == GCM else _decrypt_cbc(block, key)
        except (InvalidTag, ValueError):
            # Only a GCM tag that matched before proves the key right.
            if number == 1 or cipher == CBC:
                raise KeyMismatch from None
            raise Malformed(f"encrypted block {number} does not decrypt") from None
    return memoryview(plain)


def _blocks(data: memoryview, cipher: str) -> Iterator[_Block]:
    header = _HEADERS[cipher]
    for number in range(1, _MAX_BLOCKS + 1):
        if len(data) < header.size:
            raise Malformed(f"encrypted block {number} is cut short")
        magic, tag, rest_bytes, iv_bytes, iv, size = header.unpack_from(data)
        if (cipher_of(magic), iv_bytes, rest_bytes) != (cipher, _IV_BYTES, _FRAMING_BYTES + size):
            raise Malformed(f"encrypted block {number} has a wrong header")
        end = header.size + size
        if end > len(data):
            raise Malformed(f"encrypted block {number} is cut short")
        yield _Block(tag, iv, data[header.size : end])
        data = data[end:]
        if not data or data == _EMPTY_TRAILER:
            return
    raise Malformed(f"it has more than {_MAX_BLOCKS:,} encrypted blocks")


def _decrypt_gcm(block: _Block, key: bytes) -> bytes:
    mode = modes.GCM(block.iv[:_GCM_NONCE_BYTES], block.tag)
    decryptor = Cipher(algorithms.AES(key), mode).decryptor()
    return decryptor.update(block.ciphertext) + decryptor.finalize()


def _decrypt_cbc(block: _Block, key: bytes) -> bytes:
    decryptor = Cipher(algorithms.AES(key), modes.CBC(block.iv)).decryptor()
    unpadder = padding.PKCS7(algorithms.AES.block_size).unpadder()
    padded = decryptor.update(block.ciphertext) + decryptor.finalize()
    return unpadder.update(padded) + unpadder.finalize()
