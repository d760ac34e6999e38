"""Opening a `.ckpt`: plain, with a CRC trailer, or encrypted."""

import mmap
import zlib
from contextlib import suppress
from pathlib import Path

from trainer.checkpoint.inputs import KeyFile
from trainer.errors import refuse
from trainer.interchange.mindspore import cipher, format
from trainer.interchange.mindspore.entries import Index, Unsupported, parse
from trainer.interchange.mindspore.wire import Malformed


def is_ckpt(head: bytes) -> bool:
    """Whether a file that starts so may be a `.ckpt`. A plain one is known by one byte only."""
    return head.startswith(format.PLAIN_START) or cipher.cipher_of(head) is not None


def mapped(path: Path) -> memoryview:
    """Map a file into memory. It is unmapped with its last view."""
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def index_ckpt(data: memoryview, path: Path, key_file: KeyFile) -> tuple[Index, str, str | None]:
    """Check the `.ckpt` at `path`. Returns its entries, how it was checked, and any cipher.

    Raises `Malformed` or `Unsupported`, and `InputError` for a key that is absent or wrong.
    """
    name = cipher.cipher_of(bytes(data[:4]))
    keys = cipher.read_keys(key_file.path, key_file.setting) if name and key_file.path else []
    try:
        return (*_read(data, name, keys), name)
    except Malformed as error:
        raise Malformed(f"read as a MindSpore .ckpt, {error}") from None
    except cipher.KeyMismatch:
        part = "its first block" if name == cipher.GCM else "the file"
        wrong = f"{key_file.path} does not decrypt {path}: the key is wrong, or {part} is damaged."
        absent = f"{path} is encrypted. Name the file that holds its key."
        raise refuse(key_file.setting, wrong if keys else absent) from None


def _read(data: memoryview, cipher_name: str | None, keys: list[bytes]) -> tuple[Index, str]:
    if cipher_name is None:
        return _read_clear(data)
    if cipher_name == cipher.SM4:
        raise Unsupported(
            "It is encrypted with SM4-CBC, which cannot be read. "
            'Save it from MindSpore with enc_mode="AES-GCM".'
        )
    for key in keys:
        with suppress(cipher.KeyMismatch):
            if cipher_name == cipher.GCM:
                return parse(cipher.decrypt(data, cipher.GCM, key)), "each AES-GCM tag matches"
            return _read_cbc(data, key), "structure only: AES-CBC has no checksum"
    raise cipher.KeyMismatch


def _read_clear(data: memoryview) -> tuple[Index, str]:
    unchecked = "structure only: the file has no CRC"
    messages, trailer = data[: -format.TRAILER_BYTES], bytes(data[-format.TRAILER_BYTES :])
    if not trailer.startswith(format.CRC_MARK):
        return parse(data), unchecked
    if zlib.crc32(messages) == int.from_bytes(trailer.removeprefix(format.CRC_MARK), "big"):
        return parse(messages), "the CRC matches"
    try:
        # Nothing announces a trailer, so these bytes may be the end of the last tensor.
        return parse(data), unchecked
    except (Malformed, Unsupported):
        raise Malformed("its CRC does not match its bytes") from None


def _read_cbc(data: memoryview, key: bytes) -> Index:
    messages = cipher.decrypt(data, cipher.CBC, key)
    try:
        return parse(messages)
    except Malformed:
        # One wrong key in 256 passes the padding check, and then yields noise.
        raise cipher.KeyMismatch from None
