"""Encrypts text as a line of JSON, for the places that hold only text."""

import base64
import io
import json
import re
from pathlib import Path

from trainer.checkpoint.format.encryption import decrypt, encrypt, load_key, optional_key
from trainer.checkpoint.inputs import KeyFile, reading

_ENCRYPTED = re.compile(rb'\{"encrypted": "([A-Za-z0-9+/]*={0,2})"\}\n')


def is_encrypted(content: bytes) -> bool:
    return bool(_ENCRYPTED.fullmatch(content))


def encrypt_text(text: str, key_file: str | None) -> str:
    """Encrypt `text` if there is a key. The same text and key give the same bytes."""
    if key_file is None:
        return text
    key, parts = load_key(key_file), [text.encode()]
    content = b"".join(encrypt(parts, key, salt=key.fingerprint(parts)))
    return json.dumps({"encrypted": base64.b64encode(content).decode()}) + "\n"


def decrypt_text(content: bytes, source: Path, key_file: KeyFile) -> bytes:
    """Decrypt `content`. What is not encrypted comes back as it is, and needs no key."""
    if not (match := _ENCRYPTED.fullmatch(content)) or len(match[1]) % 4:
        return content
    with reading(source, key_file):
        file = io.BytesIO(base64.b64decode(match[1]))
        return b"".join(decrypt(file, optional_key(key_file.path), str(source)))
