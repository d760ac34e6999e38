"""A run's `checkpoints/` directory. Each change to it becomes visible in a single rename."""

import itertools
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.checkpoint.format import manifest as manifests
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.manifest import TENSOR_FILE, Label, Manifest, read_manifest
from trainer.errors import RunError
from trainer.rundir.files import sync_directory

STEP = re.compile(r"step-(0|[1-9][0-9]{0,18})")
_PARTIAL = re.compile(r"\.step-[0-9]+\.([0-9a-f]{8})\.partial")
_PRUNED = re.compile(r"\.(step-[0-9]+)\.[0-9a-f]{8}\.pruned")
_DAMAGED = re.compile(r"damaged-step-[0-9]+(\.[0-9]+)?")


class CheckpointDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._labels: dict[int, tuple[tuple[int, ...], Label]] = {}
        """By step, each with the version of the file that it was read from."""

    def directory(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def steps(self) -> list[int]:
        """Ascending, whether sound or not."""
        return sorted(int(match[1]) for match in self._matching(STEP))

    def damaged(self) -> list[Path]:
        """What was set aside."""
        return sorted(self.path / match[0] for match in self._matching(_DAMAGED))

    def manifest(self, step: int) -> Manifest:
        manifest = read_manifest(self.directory(step))
        if manifest.step != step:
            raise Damaged(f"{manifests.NAME} is that of step {manifest.step}")
        return manifest

    def labels(self) -> dict[int, Label]:
        """Of the checkpoints whose manifest can be read, by ascending step."""
        labels = {label.step: label for label in reversed(list(self.newest_labels()))}
        self._labels = {
            step: known for step, known in self._labels.copy().items() if step in labels
        }
        return labels

    def newest_labels(self) -> Iterator[Label]:
        """The same by descending step, each read only when it is drawn."""
        for step in reversed(self.steps()):
            try:
                status = (self.directory(step) / manifests.NAME).stat()
                version = (status.st_ino, status.st_ctime_ns, status.st_size)
                known = self._labels.get(step)
                if known is None or known[0] != version:
                    known = self._labels[step] = version, self.manifest(step).label()
            except (RunError, OSError):
                continue
            yield known[1]

    @contextmanager
    def staging(self, step: int, token: str | None = None) -> Iterator[Path]:
        """A directory that no reader looks at, gone when the block ends."""
        staged = self.open_staging(step, token)
        try:
            yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def open_staging(self, step: int, token: str | None) -> Path:
        """All who give the same `token` get the same directory. Without one it is empty."""
        if not self.path.is_dir():
            # No parents: a run directory that has vanished must not come back as a husk.
            self.path.mkdir(exist_ok=True)
            sync_directory(self.path.parent)
        staged = self._hidden(step, "partial", token)
        staged.mkdir(exist_ok=token is not None)
        return staged

    def commit(self, staged: Path, manifest: Manifest) -> None:
        """Make a staged checkpoint, whose files are synced, the one of its step."""
        target = self.directory(manifest.step)
        if not target.exists():
            sync_directory(staged)
            staged.rename(target)
            sync_directory(self.path)
            return
        # Directories cannot be swapped portably. The new files have new names, so they can move
        # in beside the old ones, and then the manifest switches from one set to the other.
        for name in manifest.files:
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

    def set_aside(self, step: int, why: str = "damaged") -> Path:
        aside = self._unused(f"{why}-step-{step}")
        self.directory(step).rename(aside)
        sync_directory(self.path)
        return aside

    def remove(self, step: int) -> None:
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
