"""How a run that has a key reads its data."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from trainer.checkpoint.format.encryption import MAGIC, decrypt, load_key
from trainer.data import confidential
from trainer.data.formats.unpack import decrypting


@contextmanager
def under_key(key_file: str | None) -> Iterator[None]:
    """With a key, cache nothing, and read the files that were encrypted with it."""
    opener = partial(_decrypted, key_file) if key_file else None
    with confidential(key_file is not None), decrypting(opener):
        yield


def _decrypted(key_file: str, file: io.BufferedReader, path: Path) -> io.BytesIO | None:
    if not file.peek(len(MAGIC)).startswith(MAGIC):
        return None
    return io.BytesIO(b"".join(decrypt(file, load_key(key_file), str(path))))
