"""Loads and saves `preprocessing.json`. It holds categories and words, so a key encrypts it."""

from trainer.checkpoint.encrypted_text import decrypt_text, encrypt_text, is_encrypted
from trainer.checkpoint.inputs import KeyFile, reading
from trainer.data import Preprocessing
from trainer.rundir.files import write_text
from trainer.rundir.paths import RunDir


def load_preprocessing(run: RunDir, key_file: KeyFile) -> Preprocessing:
    """Load a run's preprocessing. The key is read only if the file is encrypted."""
    path = run.preprocessing
    with reading(path):
        content = path.read_bytes()
    return Preprocessing.parse(decrypt_text(content, path, key_file), str(path))


def save_preprocessing(run: RunDir, preprocessing: Preprocessing, key_file: str | None) -> None:
    """Save a new run's preprocessing. An existing file is kept, and encrypted if there is a key."""
    path = run.preprocessing
    if run.holds_run():
        if key_file and not is_encrypted(content := path.read_bytes()):
            write_text(path, encrypt_text(content.decode(), key_file))
    elif key_file:
        write_text(path, encrypt_text(preprocessing.model_dump_json(), key_file))
    else:
        preprocessing.save(path)
