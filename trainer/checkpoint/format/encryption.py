"""AES-256-GCM over a stream, in the STREAM construction: numbered chunks and a marked last one."""

import hashlib
import hmac
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from trainer.checkpoint.format.damage import Damaged
from trainer.errors import refuse

Bytes = bytes | memoryview

SUFFIX = ".enc"
MAGIC = b"TRAINEN1"
CHUNK = 2**20
_KEY_ID, _SALT, _CHECK, _TAG = 16, 32, 8, 16
_HEADER = len(MAGIC) + _KEY_ID + _SALT + _CHECK
_SUBJECT = "checkpoint.key_file"


class Readable(Protocol):
    def read(self, count: int, /) -> bytes: ...


@dataclass(frozen=True)
class Key:
    """A run's secret, from which a key for each purpose is derived."""

    secret: bytes = field(repr=False)

    def derive(self, purpose: bytes, salt: bytes | None = None) -> bytes:
        return HKDF(SHA256(), length=32, salt=salt, info=purpose).derive(self.secret)

    @property
    def id(self) -> str:
        """A public name for the key, by which a wrong key is told from damage."""
        return self.derive(b"key id")[:_KEY_ID].hex()

    def fingerprint(self, parts: Iterable[Bytes]) -> bytes:
        """Hash `parts` with the key (HMAC), so that an outsider cannot confirm a guess."""
        digest = hmac.new(self.derive(b"fingerprint"), digestmod="sha256")
        for part in parts:
            digest.update(part)
        return digest.digest()


def load_key(path: str | Path) -> Key:
    """Read a key file: 32 raw bytes or 64 hex digits."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(1024)
    except OSError as error:
        raise refuse(_SUBJECT, f"{path} cannot be read: {error.strerror}.") from None
    text = content.strip()
    if re.fullmatch(rb"[0-9a-fA-F]{64}", text):
        return Key(bytes.fromhex(text.decode()))
    # 32 hex digits are a 16-byte key that would pass for a raw one of half the strength.
    if len(content) == 32 and not re.fullmatch(rb"[0-9a-fA-F]+", text):
        return Key(content)
    raise refuse(
        _SUBJECT,
        f"{path} does not hold a key: 32 raw bytes or 64 hex digits.\n"
        "Make one with: openssl rand -hex 32",
    )


def encrypted_path(path: Path) -> Path:
    return path.with_name(path.name + SUFFIX)


def optional_key(path: str | Path | None) -> Key | None:
    return None if path is None else load_key(path)


def matching_key(key: Key | None, key_id: str, source: str | Path) -> Key:
    """Return `key`, or refuse it if `source` was encrypted with another."""
    if key is None:
        raise refuse(_SUBJECT, f"{source} is encrypted. Name the file that holds its key.")
    if key.id != key_id:
        raise refuse(_SUBJECT, f"This is the wrong key: {source} was encrypted with another.")
    return key


def encrypt(parts: Iterable[Bytes], key: Key, salt: bytes | None = None) -> Iterator[bytes]:
    """Encrypt `parts` into the chunks of a file. A `salt` must never serve two contents."""
    salt = salt or os.urandom(_SALT)
    header = _checked(MAGIC + bytes.fromhex(key.id) + salt)
    cipher = AESGCM(key.derive(b"file", salt))
    yield header
    for index, chunk in enumerate(_chunks(parts)):
        yield cipher.encrypt(_nonce(index, last=len(chunk) < CHUNK), chunk, header)


def decrypt(file: Readable, key: Key | None, name: str) -> Iterator[bytes]:
    """Decrypt a file chunk by chunk. It is whole only if the iteration ends without an error."""
    header = file.read(_HEADER)
    if len(header) < _HEADER or header != _checked(header[:-_CHECK]):
        raise Damaged(f"{name} has a damaged header")
    if not header.startswith(MAGIC):
        raise refuse(name, "A newer version of train encrypted this file. Upgrade to read it.")
    key_id, salt = header[len(MAGIC) :][:_KEY_ID], header[:-_CHECK][-_SALT:]
    cipher = AESGCM(matching_key(key, key_id.hex(), name).derive(b"file", salt))
    index, last = 0, False
    while not last:
        encrypted = file.read(CHUNK + _TAG)
        last = len(encrypted) < CHUNK + _TAG
        try:
            yield cipher.decrypt(_nonce(index, last), encrypted, header)
        except InvalidTag:
            raise Damaged(f"{name} is changed or cut in its chunk {index}") from None
        index += 1


def _checked(header: bytes) -> bytes:
    return header + hashlib.sha256(header).digest()[:_CHECK]


def _nonce(index: int, last: bool) -> bytes:
    return index.to_bytes(11, "big") + bytes([last])


def _chunks(parts: Iterable[Bytes]) -> Iterator[bytearray]:
    """Regroup `parts` into full chunks, and a last one that is shorter and may be empty."""
    chunk = bytearray()
    for part in parts:
        rest = memoryview(part)
        while rest:
            room = CHUNK - len(chunk)
            chunk += rest[:room]
            rest = rest[room:]
            if len(chunk) == CHUNK:
                yield chunk
                chunk = bytearray()
    yield chunk
