"""A run's `checkpoints/` directory. Each change to it becomes visible in a single rename."""

import hashlib
import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.checkpoint.format import manifest as manifests
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.encryption import Bytes
from trainer.checkpoint.format.manifest import (
    TENSOR_FILE,
    CheckpointInfo,
    Manifest,
    StoredFile,
    read_manifest,
)
from trainer.errors import RunError
from trainer.rundir.files import replacing, sync_directory

STEP = re.compile(r"step-(0|[1-9][0-9]{0,18})")
_PARTIAL = re.compile(r"\.step-[0-9]+\.([0-9a-f]{8})\.partial")
_PRUNED = re.compile(r"\.(step-[0-9]+)\.[0-9a-f]{8}\.pruned")
_DAMAGED = re.compile(r"damaged-step-[0-9]+(\.[0-9]+)?")


class CheckpointDirectory:
    """Lists, commits and removes the `step-N` folders, and keeps the `frozen` one."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.frozen = path / manifests.FROZEN
        self._infos: dict[int, tuple[tuple[int, ...], CheckpointInfo]] = {}
        """By step, each with the version of the file that it was read from."""

    def directory(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def steps(self) -> list[int]:
        """List the steps that have a folder, damaged or not, in ascending order."""
        return sorted(int(match[1]) for match in self._matching(STEP))

    def damaged(self) -> list[Path]:
        """List the folders that were set aside as damaged."""
        return sorted(self.path / match[0] for match in self._matching(_DAMAGED))

    def manifest(self, step: int) -> Manifest:
        manifest = read_manifest(self.directory(step))
        if manifest.step != step:
            raise Damaged(f"{manifests.NAME} is that of step {manifest.step}")
        return manifest

    def infos(self) -> dict[int, CheckpointInfo]:
        """Describe the checkpoints whose manifest can be read, by ascending step."""
        infos = {info.step: info for info in reversed(list(self.newest_infos()))}
        self._infos = {step: known for step, known in self._infos.copy().items() if step in infos}
        return infos

    def newest_infos(self) -> Iterator[CheckpointInfo]:
        """Yield the same by descending step, reading each only when it is needed."""
        for step in reversed(self.steps()):
            try:
                status = (self.directory(step) / manifests.NAME).stat()
                version = (status.st_ino, status.st_ctime_ns, status.st_size)
                known = self._infos.get(step)
                if known is None or known[0] != version:
                    known = self._infos[step] = version, self.manifest(step).info()
            except (RunError, OSError):
                continue
            yield known[1]

    @contextmanager
    def staging(self, step: int, token: str | None = None) -> Iterator[Path]:
        """Open a hidden folder to write in, and remove it when the block ends."""
        staged = self.open_staging(step, token)
        try:
            yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def open_staging(self, step: int, token: str | None) -> Path:
        """Create a hidden folder: an empty one, or the one of all who give the same `token`."""
        _create(self.path)
        staged = self._hidden(step, "partial", token)
        staged.mkdir(exist_ok=token is not None)
        return staged

    def commit(self, staged: Path, manifest: Manifest) -> None:
        """Publish a staged checkpoint, whose files are synced, as the one of its step."""
        target = self.directory(manifest.step)
        if not target.exists():
            sync_directory(staged)
            staged.rename(target)
            sync_directory(self.path)
            return
        # Directories cannot be swapped portably. The new files have new names, so they can move
        # in beside the old ones, and then the manifest switches from one set to the other.
        for name in manifest.files:
            if not manifest.is_frozen(name) or (staged / name).exists():
                (staged / name).replace(target / name)
        sync_directory(target)
        (staged / manifests.NAME).replace(target / manifests.NAME)
        sync_directory(target)
        # The save that made `target` may have been killed before it could do this.
        sync_directory(self.path)
        with suppress(OSError):
            for path in list(target.iterdir()):
                if TENSOR_FILE.fullmatch(path.name) and path.name not in manifest.files:
                    path.unlink()

    def create_frozen(self) -> Path:
        """Create the folder of the frozen tensors, unless it exists."""
        _create(self.path)
        _create(self.frozen)
        return self.frozen

    def put_frozen(self, name: str, stored: StoredFile, parts: Iterable[Bytes]) -> None:
        """Replace a file of frozen tensors. Raises `Damaged` unless `parts` have its hash."""
        digest = hashlib.sha256()
        with replacing(self.create_frozen() / name) as file:
            for part in parts:
                digest.update(part)
                file.write(part)
            if digest.hexdigest() != stored.sha256:
                raise Damaged("the values there are not the ones that were stored")

    def link_frozen(self, name: str, directory: Path) -> None:
        """Hard-link a frozen file into a checkpoint if possible, so that it can be copied alone."""
        with suppress(OSError):
            (directory / name).hardlink_to(self.frozen / name)

    def prune_frozen(self) -> None:
        """Remove frozen files that no checkpoint uses, such as plain ones once a key is added."""
        unused = {path.name for path in self.frozen.glob("*") if TENSOR_FILE.fullmatch(path.name)}
        # A manifest that cannot be read may need any of them.
        with suppress(RunError):
            for step in reversed(self.steps()) if unused else ():
                if not (unused := unused - self.manifest(step).files.keys()):
                    return
            for name in unused:
                (self.frozen / name).unlink()

    def set_aside(self, step: int, why: str = "damaged") -> Path:
        """Rename a checkpoint to `WHY-step-N`, where it is kept but never resumed from."""
        aside = self._unused(f"{why}-step-{step}")
        self.directory(step).rename(aside)
        sync_directory(self.path)
        return aside

    def remove(self, step: int) -> None:
        """Delete a checkpoint. It vanishes in one rename, and is emptied afterwards."""
        # A link is the user's doing, and its target is not ours to empty.
        if not self.directory(step).is_symlink():
            pruned = self._hidden(step, "pruned")
            self.directory(step).rename(pruned)
            sync_directory(self.path)
            self._empty(pruned, f"step-{step}")

    def sweep(self, spared: str | None = None) -> None:
        """Clear away what a killed writer left. `spared` is the token of a save under way."""
        for match in self._matching(_PARTIAL):
            if match[1] != spared:
                shutil.rmtree(self.path / match[0], ignore_errors=True)
        for match in self._matching(_PRUNED):
            with suppress(OSError):
                self._empty(self.path / match[0], match[1])

    def _empty(self, directory: Path, former_name: str) -> None:
        """Delete our files. Any that the user put among them stay, in `pruned-step-N`."""
        paths = list(directory.iterdir())
        ours = [p for p in paths if p.name == manifests.NAME or TENSOR_FILE.fullmatch(p.name)]
        for path in ours:
            path.unlink()
        if len(ours) == len(paths):
            directory.rmdir()
        else:
            directory.rename(self._unused(f"pruned-{former_name}"))

    def _matching(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        try:
            names = os.listdir(self.path)  # noqa: PTH208 - paths would cost ten times as much
            return list(filter(None, map(pattern.fullmatch, names)))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise RunError(f"{self.path} cannot be listed: {error.strerror}.") from None

    def _hidden(self, step: int, kind: str, token: str | None = None) -> Path:
        return self.path / f".step-{step}.{token or secrets.token_hex(4)}.{kind}"

    def _unused(self, name: str) -> Path:
        names = itertools.chain([name], (f"{name}.{n}" for n in itertools.count(2)))
        return next(self.path / name for name in names if not (self.path / name).exists())


def _create(folder: Path) -> None:
    if not folder.is_dir():
        # No parents: a run directory that has vanished must not come back half empty.
        folder.mkdir(exist_ok=True)
        sync_directory(folder.parent)


def write_synced(path: Path, parts: Iterable[Bytes]) -> StoredFile:
    """Create a file, sync it, and return its size and hash."""
    digest = hashlib.sha256()
    with path.open("xb", buffering=2**18) as file:
        for part in parts:
            digest.update(part)
            file.write(part)
        file.flush()
        os.fsync(file.fileno())
        return StoredFile(size=file.tell(), sha256=digest.hexdigest())
