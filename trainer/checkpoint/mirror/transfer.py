"""Copying between a run and its mirror. In both directions a checkpoint's manifest goes last."""

import io
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.checkpoint import encryption, retention
from trainer.checkpoint import manifest as manifests
from trainer.checkpoint.damage import Damaged
from trainer.checkpoint.manifest import TENSOR_FILE, Manifest
from trainer.checkpoint.mirror import ownership
from trainer.checkpoint.mirror.remote import open_remote, shown
from trainer.checkpoint.shelf import STEP, Shelf
from trainer.checkpoint.writer import Emit, write_synced
from trainer.errors import RunError
from trainer.rundir.files import replacing
from trainer.rundir.paths import RunDir
from trainer.spec.checkpoint import CheckpointSpec

_HELD = ".mirroring"


class Transfer:
    """Each method can be tried again after an `OSError`."""

    def __init__(self, run: RunDir, spec: CheckpointSpec, emit: Emit) -> None:
        assert spec.mirror
        self.run = run
        self.spec = spec
        self.emit = emit
        self.location = spec.mirror
        self.remote = open_remote(spec.mirror)
        self.shelf = Shelf(run.checkpoints)
        self._results = [run.model, run.model.with_name(run.model.name + encryption.SUFFIX)]
        self._logs = [run.metrics, run.events]
        # The config is last: with it, a directory holds a run.
        self._records = [
            *self._logs,
            *self._results,
            run.history,
            run.summary,
            run.preprocessing,
            run.launch,
            run.config,
        ]
        self._sent: dict[Path, tuple[int, ...]] = {}
        self._mirrored: dict[int, Manifest] = {}

    def check(self) -> None:
        ownership.read_owner(self.remote, self.location, self.run)

    def upload(self) -> None:
        """Bring the mirror up to date."""
        ownership.claim(self.remote, self.location, self.run)
        self._refresh()
        labels = self.shelf.labels()
        due = [
            step
            for step, label in reversed(labels.items())
            if step not in self._mirrored or self._mirrored[step].label() != label
        ]
        # Before the checkpoints, which are of no use without the config and the log up to them.
        self._upload_records()
        for step in due:
            self._upload_checkpoint(step)
        if shared := labels.keys() & self._mirrored.keys():
            self._prune(max(shared))

    def recover(self) -> bool:
        """Fill a directory that holds no run from the mirror, if that holds one."""
        owner = ownership.read_owner(self.remote, self.location, self.run)
        names = self.remote.names("")
        if owner is None or self.run.config.name not in names:
            return False
        self.run.path.mkdir(parents=True, exist_ok=True)
        self.shelf.sweep()
        steps = self._committed_steps()
        good = [step for step in steps if self._download_checkpoint(step)]
        if steps and not good:
            raise RunError(f"No checkpoint in the mirror {shown(self.location)} is good.")
        ownership.adopt(self.run, owner)
        for path in self._records:
            if path.name in names:
                with replacing(path) as file:
                    file.writelines(self.remote.chunks(path.name))
        reached = f"up to step {good[-1]}" if good else "which has no checkpoint yet"
        self.emit(
            "mirror_recovered",
            step=good[-1] if good else None,
            message=f"Recovered the run from the mirror {shown(self.location)}, {reached}.",
        )
        return True

    def fetch_newest(self) -> bool:
        """Bring back the newest good checkpoint that can be resumed, if there is one."""
        if ownership.read_owner(self.remote, self.location, self.run) is None:
            return False
        steps = self._committed_steps()
        good = [m for step in reversed(steps) if (m := self._manifest(step, report=True))]
        whole = [manifest.step for manifest in good if manifest.resumable]
        for step in whole:
            if self._download_checkpoint(step):
                message = f"Fetched step {step} from the mirror {shown(self.location)}."
                self.emit("mirror_recovered", step=step, message=message)
                return True
        if whole or len(good) < len(steps):
            raise RunError(
                f"No checkpoint is good, in {self.shelf.path} or in the mirror "
                f"{shown(self.location)}, so the run cannot be resumed."
            )
        return False

    def _folder(self, step: int) -> str:
        return f"{self.run.checkpoints.name}/step-{step}"

    def _steps(self) -> list[int]:
        names = self.remote.names(self.run.checkpoints.name)
        return sorted(int(match[1]) for name in names if (match := STEP.fullmatch(name)))

    def _committed_steps(self) -> list[int]:
        """A folder without a manifest is an upload that was cut short, and no damage."""
        return [s for s in self._steps() if manifests.NAME in self.remote.names(self._folder(s))]

    def _manifest(self, step: int, report: bool = False) -> Manifest | None:
        name = f"{self._folder(step)}/{manifests.NAME}"
        try:
            content = b"".join(_at_most(manifests.MAX_BYTES, self.remote.chunks(name)))
            manifest = manifests.parse_manifest(content, f"{shown(self.location)}/{name}")
            if manifest.step != step:
                raise Damaged(f"{manifests.NAME} is that of step {manifest.step}")
        except FileNotFoundError:
            return None
        except Damaged as damage:
            if report:
                self._report(step, damage)
            return None
        return manifest

    def _report(self, step: int, damage: Damaged) -> None:
        message = f"Step {step} in the mirror {shown(self.location)} is damaged: {damage}."
        self.emit("checkpoint_damaged", step=step, message=message)

    def _refresh(self) -> None:
        found = {step: self._mirrored.get(step) or self._manifest(step) for step in self._steps()}
        self._mirrored = {step: manifest for step, manifest in found.items() if manifest}

    def _upload_records(self) -> None:
        names = self.remote.names("")
        for path in self._records:
            if not path.exists():
                # A result or summary that was discarded would bring a stale run back.
                if path.name in names and path in (*self._results, self.run.summary):
                    self.remote.remove(path.name)
                continue
            status = path.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if path.name in names and self._sent.get(path) == version:
                continue
            with path.open("rb") as file:
                if path in self._logs:
                    lines = file.read(status.st_size)
                    self.remote.put(path.name, io.BytesIO(lines[: lines.rfind(b"\n") + 1]))
                else:
                    self.remote.put(path.name, file)
            self._sent[path] = version

    def _upload_checkpoint(self, step: int) -> None:
        began, folder = time.perf_counter(), self._folder(step)
        manifest = None
        try:
            manifest = self.shelf.manifest(step)
            with self._held(manifest) as directory:
                self._upload_files(directory, manifest)
        except Damaged as damage:
            # Unless the writer pruned or replaced it meanwhile.
            with suppress(Damaged):
                if self.shelf.manifest(step) == manifest:
                    message = f"Step {step} is damaged and was not mirrored: {damage}."
                    self.emit("checkpoint_damaged", step=step, message=message)
            return
        self.remote.put(f"{folder}/{manifests.NAME}", io.BytesIO(manifest.encode()))
        self._mirrored[step] = manifest
        self._remove_files(step, spared=manifest.files)
        self.emit("checkpoint_mirrored", step=step, seconds=time.perf_counter() - began)

    def _upload_files(self, directory: Path, manifest: Manifest) -> None:
        there = {
            stored.sha256: f"{self._folder(step)}/{name}"
            for step, earlier in self._mirrored.items()
            for name, stored in earlier.files.items()
            if stored.fingerprint
        }
        for name, stored in manifest.files.items():
            target = f"{self._folder(manifest.step)}/{name}"
            if stored.sha256 in there:
                with suppress(OSError):
                    self.remote.duplicate(target, there[stored.sha256])
                    continue
            manifests.verify_file(directory / name, stored)
            with (directory / name).open("rb") as file:
                self.remote.put(target, file)

    @contextmanager
    def _held(self, manifest: Manifest) -> Iterator[Path]:
        """Links to the files. Else a mirror that is slower than pruning would never get one."""
        directory, held = self.shelf.directory(manifest.step), self.shelf.path / _HELD
        shutil.rmtree(held, ignore_errors=True)
        with suppress(OSError):
            held.mkdir()
            for name in manifest.files:
                (held / name).hardlink_to(directory / name)
            directory = held
        try:
            yield directory
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _prune(self, newest: int) -> None:
        for step in retention.expired(self._mirrored, self.spec, newest):
            self.remote.remove(f"{self._folder(step)}/{manifests.NAME}")
            del self._mirrored[step]
        for step in self._steps():
            abandoned = step < newest and step not in self._mirrored
            if abandoned and manifests.NAME not in self.remote.names(self._folder(step)):
                self._remove_files(step)

    def _remove_files(self, step: int, spared: Iterable[str] = ()) -> None:
        folder = self._folder(step)
        for name in set(self.remote.names(folder)).difference(spared):
            unfinished = name.endswith(".partial")
            if TENSOR_FILE.fullmatch(name) or unfinished:
                self.remote.remove(f"{folder}/{name}")

    def _download_checkpoint(self, step: int) -> bool:
        if not (manifest := self._manifest(step, report=True)):
            return False
        try:
            with self.shelf.staging(step) as staged:
                present = self.remote.names(self._folder(step))
                for name, stored in manifest.files.items():
                    if name not in present:
                        raise Damaged(f"{name} is missing")
                    chunks = self.remote.chunks(f"{self._folder(step)}/{name}")
                    got = write_synced(staged / name, _at_most(stored.size, chunks))
                    manifests.check_hash(name, got.sha256, stored)
                write_synced(staged / manifests.NAME, [manifest.encode()])
                self.shelf.commit(staged, manifest)
        except Damaged as damage:
            self._report(step, damage)
            return False
        return True


def _at_most(limit: int, chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Stops after the chunk that passes `limit`, so that too long a file still shows as one."""
    for chunk in chunks:
        yield chunk
        limit -= len(chunk)
        if limit < 0:
            return
