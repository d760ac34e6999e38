"""The preprocessing as a run or an export stores it: JSON, which a key encrypts.

It holds text of the data: categories, class names and words.
"""

import base64
import io
import json
import re
from pathlib import Path

from trainer.checkpoint.encryption import decrypt, encrypt, load_key, optional_key
from trainer.checkpoint.sources import KeyFile, reading
from trainer.data import Preprocessing
from trainer.rundir.files import write_text
from trainer.rundir.paths import RunDir

_ENCRYPTED = re.compile(rb'\{"encrypted": "([A-Za-z0-9+/]*={0,2})"\}\n')


def load_preprocessing(run: RunDir, key_file: KeyFile) -> Preprocessing:
    """That of any run. The key is read only if the file is encrypted."""
    with reading(run.preprocessing):
        content = run.preprocessing.read_bytes()
    return parse_preprocessing(content, run.preprocessing, key_file)


def parse_preprocessing(content: bytes, source: Path, key_file: KeyFile) -> Preprocessing:
    if (match := _ENCRYPTED.fullmatch(content)) and len(match[1]) % 4 == 0:
        with reading(source, key_file):
            file, key = io.BytesIO(base64.b64decode(match[1])), optional_key(key_file.path)
            content = b"".join(decrypt(file, key, str(source)))
    return Preprocessing.parse(content, str(source))


def dump_preprocessing(preprocessing: Preprocessing, key_file: str | None) -> str:
    text = preprocessing.model_dump_json()
    return text if key_file is None else _encrypted(text.encode(), key_file)


def save_preprocessing(run: RunDir, preprocessing: Preprocessing, key_file: str | None) -> None:
    """A run that exists keeps what it has, but a plain file is encrypted once there is a key."""
    if not run.holds_run() and key_file is None:
        preprocessing.save(run.preprocessing)
    elif not run.holds_run():
        write_text(run.preprocessing, dump_preprocessing(preprocessing, key_file))
    elif key_file and not _ENCRYPTED.fullmatch(content := run.preprocessing.read_bytes()):
        write_text(run.preprocessing, _encrypted(content, key_file))


def _encrypted(content: bytes, key_file: str) -> str:
    key = load_key(key_file)
    # With a salt that follows from the content, the same run gives the same bytes.
    sealed = b"".join(encrypt([content], key, key.fingerprint([content])))
    return json.dumps({"encrypted": base64.b64encode(sealed).decode()}) + "\n"
