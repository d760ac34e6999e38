"""What can be known of the checkpoint settings before training, without any network."""

import os

from trainer.checkpoint.encryption import optional_key
from trainer.checkpoint.mirror.remote import SUBJECT, check_driver, is_url, local_path
from trainer.errors import Problems, refuse
from trainer.spec.checkpoint import CheckpointSpec


def check(spec: CheckpointSpec) -> None:
    problems = Problems()
    with problems.collect():
        optional_key(spec.key_file)
    if spec.mirror:
        with problems.collect():
            (check_driver if is_url(spec.mirror) else _check_directory)(spec.mirror)
    problems.raise_if_any()


def _check_directory(location: str) -> None:
    path = local_path(location).absolute()
    existing = next(folder for folder in (path, *path.parents) if os.path.lexists(folder))
    if not existing.is_dir():
        raise refuse(SUBJECT, f"{existing} is not a directory.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise refuse(SUBJECT, f"{existing} cannot be written to.")
