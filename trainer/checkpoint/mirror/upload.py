"""Copies from a run to its mirror. A checkpoint's manifest is sent last and removed first."""

import io
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse
from pathlib import Path

from trainer.checkpoint import retention
from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.manifest import TENSOR_FILE, Manifest, verify_file
from trainer.checkpoint.mirror import catalog, ownership
from trainer.checkpoint.mirror.remote import Remote
from trainer.checkpoint.writer import Emit
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec

_HELD = ".mirroring"


class Uploader:
    """Sends what the mirror lacks, and prunes it by the run's rules."""

    def __init__(self, run: RunDir, remote: Remote, spec: CheckpointSpec, emit: Emit) -> None:
        self.run = run
        self.remote = remote
        self.spec = spec
        self.emit = emit
        self.checkpoint_dir = CheckpointDirectory(run.checkpoints)
        self._sent: dict[Path, tuple[int, ...]] = {}
        self._mirrored: dict[int, Manifest] = {}
        self._damaged: list[Manifest] = []

    def update(self) -> None:
        """Bring the mirror up to date. After an `OSError` it can be tried again."""
        ownership.claim(self.remote, self.run)
        self._refresh()
        infos = self.checkpoint_dir.infos()
        present = self.remote.names("")
        for path in catalog.outcomes(self.run):
            if path.name in present and not path.exists():
                self.remote.remove(path.name)
        # A checkpoint is of no use without the records up to it, nor a result without its state.
        self._send_changed(catalog.records(self.run), present)
        for step, info in reversed(infos.items()):
            if step not in self._mirrored or self._mirrored[step].info() != info:
                self._send_checkpoint(step)
        if infos and (newest := self._mirrored.get(max(infos))):
            with suppress(Damaged):
                self._send_frozen(newest)  # the mirror may have lost one since
        self._send_changed(catalog.outcomes(self.run), present)
        self._prune(local=set(infos))

    def _refresh(self) -> None:
        known, self._mirrored = self._mirrored, {}
        for step in catalog.steps(self.remote):
            with suppress(Damaged):
                if manifest := known.get(step) or catalog.read_manifest(self.remote, step):
                    self._mirrored[step] = manifest

    def _send_changed(self, paths: list[Path], present: list[str]) -> None:
        for path in filter(Path.exists, paths):
            status = path.stat()
            version = (status.st_ino, status.st_mtime_ns, status.st_size)
            if path.name in present and self._sent.get(path) == version:
                continue
            with path.open("rb") as file:
                if path.suffix == ".jsonl":
                    # A log is live, and may end in half a line.
                    lines = file.read(status.st_size)
                    self.remote.put(path.name, io.BytesIO(lines[: lines.rfind(b"\n") + 1]))
                else:
                    self.remote.put(path.name, file)
            self._sent[path] = version

    def _send_checkpoint(self, step: int) -> None:
        began = time.perf_counter()
        manifest = self._local_manifest(step)
        if manifest is None or manifest in self._damaged:
            return
        try:
            with self._held(manifest) as directory:
                self._send_frozen(manifest)
                self._send_files(directory, manifest)
        except Damaged as damage:
            # What the writer has pruned or replaced meanwhile is not damaged.
            if self._local_manifest(step) == manifest:
                self._damaged.append(manifest)
                message = f"The checkpoint of step {step} is damaged and not mirrored: {damage}."
                self.emit("checkpoint_damaged", step=step, message=message)
            return
        self.remote.put(catalog.manifest_name(step), io.BytesIO(manifest.encode()))
        self._mirrored[step] = manifest
        self._remove_files(step, spared=manifest.files)
        self.emit("checkpoint_mirrored", step=step, seconds=time.perf_counter() - began)

    def _local_manifest(self, step: int) -> Manifest | None:
        try:
            return self.checkpoint_dir.manifest(step)
        except Damaged:
            return None

    def _send_frozen(self, manifest: Manifest) -> None:
        """Send those of a checkpoint's frozen files that the mirror lacks or has damaged."""
        names = list(filter(manifest.is_frozen, manifest.files))
        present = self.remote.names(catalog.FROZEN) if names else []
        for name in names:
            marker, path = catalog.resend_marker(self.run, name), self.checkpoint_dir.frozen / name
            if name not in present or marker.exists():
                verify_file(path, manifest.files[name])
                with path.open("rb") as file:
                    self.remote.put(f"{catalog.FROZEN}/{name}", file)
                marker.unlink(missing_ok=True)

    def _send_files(self, directory: Path, manifest: Manifest) -> None:
        there = {
            stored.sha256: f"{catalog.folder(step)}/{name}"
            for step, earlier in self._mirrored.items()
            for name, stored in earlier.files.items()
        }
        # A table's files keep their names from one checkpoint to another.
        namesakes = {
            (name, stored.sha256): f"{catalog.folder(step)}/{name}"
            for step, earlier in self._mirrored.items()
            for name, stored in earlier.files.items()
            if step != manifest.step
        }
        for name in filterfalse(manifest.is_frozen, manifest.files):
            stored = manifest.files[name]
            target = f"{catalog.folder(manifest.step)}/{name}"
            twin = there.get(stored.sha256) if stored.fingerprint else None
            if (source := namesakes.get((name, stored.sha256), twin)) and source != target:
                with suppress(OSError):
                    self.remote.duplicate(target, source)
                    continue
            verify_file(directory / name, stored)
            with (directory / name).open("rb") as file:
                self.remote.put(target, file)

    @contextmanager
    def _held(self, manifest: Manifest) -> Iterator[Path]:
        """Hold links to a checkpoint's files, so that pruning cannot outrun a slow mirror."""
        directory, held = (
            self.checkpoint_dir.directory(manifest.step),
            self.checkpoint_dir.path / _HELD,
        )
        shutil.rmtree(held, ignore_errors=True)
        with suppress(OSError):
            held.mkdir()
            for name in filterfalse(manifest.is_frozen, manifest.files):
                (held / name).hardlink_to(directory / name)
            directory = held
        try:
            yield directory
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _prune(self, local: set[int]) -> None:
        if not (shared := local & self._mirrored.keys()):
            return
        newest = max(shared)
        for step in set(retention.expired(self._mirrored, self.spec, newest)) - local:
            self.remote.remove(catalog.manifest_name(step))
            del self._mirrored[step]
        for step in catalog.steps(self.remote):
            # A damaged checkpoint stays, as it does in the run directory.
            with suppress(Damaged):
                unlisted = step < newest and step not in self._mirrored
                if unlisted and catalog.read_manifest(self.remote, step) is None:
                    self._remove_files(step)
        self._prune_frozen()

    def _prune_frozen(self) -> None:
        used = {n for m in self._mirrored.values() for n in filter(m.is_frozen, m.files)}
        # A step without a readable manifest may need any of them.
        if used and self._mirrored.keys() >= set(catalog.steps(self.remote)):
            for name in set(self.remote.names(catalog.FROZEN)) - used:
                if TENSOR_FILE.fullmatch(name):
                    self.remote.remove(f"{catalog.FROZEN}/{name}")

    def _remove_files(self, step: int, spared: Iterable[str] = ()) -> None:
        folder = catalog.folder(step)
        for name in set(self.remote.names(folder)).difference(spared):
            if TENSOR_FILE.fullmatch(name) or name.endswith(".partial"):
                self.remote.remove(f"{folder}/{name}")
