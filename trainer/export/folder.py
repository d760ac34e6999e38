"""Writes a folder whole or not at all, in place of nothing but an earlier export."""

import fcntl
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.errors import refuse
from trainer.export.destination import KEY, writing
from trainer.rundir.files import read_json, sync_directory, why_unwritable, write_json
from trainer.wording import excerpt

CONTENTS = ".exported.json"
"""The hash of each file that an export wrote. It tells them from the user's."""
_LEFTOVER = re.compile(r"\.export\.[0-9]+\.partial")


def check_folder(output: Path) -> None:
    """Refuse a place that holds anything but an untouched earlier export."""
    with writing(output):
        target = output.resolve()
        if target.exists() and not target.is_dir():
            raise refuse(KEY, "A file has this name, and this format is a folder.")
        if target.is_mount() or Path.cwd().is_relative_to(target):
            raise refuse(KEY, "This folder cannot be replaced. Name a new one inside it.")
        if reason := why_unwritable(target.parent) or why_unwritable(target):
            raise refuse(KEY, reason)
        written = read_json(target / CONTENTS)
        for path in target.rglob("*"):
            name = str(path.relative_to(target))
            if not _is_ours(path, name, written):
                reason = f"It holds {excerpt(name)}, which no export wrote as it is now."
                raise refuse(KEY, f"{reason} Name a new folder.")


def _is_ours(path: Path, name: str, written: dict[str, str]) -> bool:
    if path.is_symlink():
        return False
    if path.is_dir():
        return any(file.startswith(f"{name}/") for file in written)
    if name == CONTENTS:
        return bool(written)
    return name in written and path.is_file() and written[name] == _digest(path)


@contextmanager
def creating_folder(output: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the name `output` if the block ends well."""
    with writing(output):
        target = output.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with _workspace(target.parent) as workspace:
            new, old = workspace / "new", workspace / "old"
            new.mkdir()
            yield new
            _seal(new)
            check_folder(output)  # again, as writing may have taken long
            if target.exists():
                shutil.copymode(target, new)
                target.rename(old)
            try:
                new.rename(target)
            finally:
                if old.exists() and not target.exists():
                    old.rename(target)
            sync_directory(target.parent)


@contextmanager
def _workspace(parent: Path) -> Iterator[Path]:
    """A hidden folder that is locked while in use, so that the next export can clear a dead one."""
    for leftover in parent.iterdir():
        if _LEFTOVER.fullmatch(leftover.name):
            with suppress(OSError), (leftover / "lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                shutil.rmtree(leftover)
    workspace = parent / f".export.{secrets.randbits(48)}.partial"
    workspace.mkdir()
    try:
        with (workspace / "locking").open("wb") as own:
            with suppress(OSError):  # where there are no locks, nothing is cleared either
                fcntl.flock(own, fcntl.LOCK_EX)
                (workspace / "locking").rename(workspace / "lock")
            yield workspace
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _seal(folder: Path) -> None:
    """List the files, and flush them to the disk."""
    paths = sorted(folder.rglob("*"))
    files = [path for path in paths if path.is_file()]
    write_json(folder / CONTENTS, {str(f.relative_to(folder)): _digest(f) for f in files})
    for path in files:
        shutil.copymode(folder / CONTENTS, path)  # safetensors writes for the owner alone
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
