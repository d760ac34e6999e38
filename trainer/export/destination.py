"""Where an export may go, and writing it there whole or not at all."""

import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from trainer.checkpoint import manifest
from trainer.errors import RunError, refuse
from trainer.rundir.files import replacing
from trainer.rundir.paths import RunDir

_KEY = "output"
_STORAGE_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO}


def check_destination(output: Path, sources: Mapping[str, str | None]) -> None:
    """Refuse a run's own files, whichever run it is, and the `sources` (by their config keys)."""
    with _writing(output):
        if output.exists() and not output.is_file():
            raise refuse(_KEY, "Something that is not a file has this name. Choose another.")
        for key, path in sources.items():
            if path and output.exists() and Path(path).exists() and output.samefile(path):
                raise refuse(_KEY, f"It is the file that {key} names. Choose another name.")
        for place in (output.parent.resolve() / output.name, output.resolve()):
            if run := _owner(place):
                raise refuse(_KEY, f"It would be among the files that {run} keeps. Choose another.")


def _owner(path: Path) -> Path | None:
    for folder in path.parents:
        run = RunDir(folder)
        # A project may have a config.yaml too; a mirror may have nothing but checkpoints.
        is_run = run.launch.is_file() or any(run.checkpoints.glob(f"step-*/{manifest.NAME}"))
        if is_run and (path in vars(run).values() or path.is_relative_to(run.checkpoints)):
            return folder
    is_checkpoint = (path.parent / manifest.NAME).is_file()
    return path.parent if is_checkpoint and manifest.TENSOR_FILE.fullmatch(path.name) else None


@contextmanager
def creating(output: Path) -> Iterator[BinaryIO]:
    with _writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as file:
            yield file


@contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in _STORAGE_ERRORS:
            raise RunError(f"{output} could not be written: {error.strerror}.") from None
        raise refuse(_KEY, f"It cannot be written: {error.strerror}.") from None
