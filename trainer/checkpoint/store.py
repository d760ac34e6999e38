"""Finds and restores the newest good checkpoint of a run."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trainer.checkpoint import mirror, reader
from trainer.checkpoint.directory import CheckpointDirectory
from trainer.checkpoint.format.damage import Damaged
from trainer.checkpoint.format.encryption import matching_key, optional_key
from trainer.checkpoint.format.manifest import Manifest, verify_file
from trainer.checkpoint.format.migration import migrate_progress
from trainer.checkpoint.writer import Emit, set_aside
from trainer.errors import RunError
from trainer.rundir.logs import read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec
from trainer.state import Snapshot

Read = Callable[[Path, Manifest], Snapshot]


class CheckpointStore:
    """A run's checkpoints, with their key and settings. Only `restore` may write."""

    def __init__(self, run: RunDir, spec: CheckpointSpec, emit: Emit) -> None:
        self.run = run
        self.spec = spec
        self.emit = emit
        self.key = optional_key(spec.key_file)
        self.checkpoint_dir = CheckpointDirectory(run.checkpoints)

    def steps(self) -> list[int]:
        """List the steps that have a checkpoint with a sound manifest, in ascending order."""
        return list(self.checkpoint_dir.infos())

    def newest_progress(self) -> dict[str, Any] | None:
        """The progress that `restore` will give, unless it finds that checkpoint damaged."""
        for step in reversed(self.checkpoint_dir.steps()):
            with suppress(Damaged):
                if (manifest := self.checkpoint_dir.manifest(step)).resumable:
                    return manifest.progress
        return None

    def restore(self, read: Read | None = None, frozen: Collection[str] = ()) -> Snapshot | None:
        """Load the newest good state, and set damaged ones aside. None if the run never saved.

        The tensors named in `frozen` are left out, as they are loaded on their own.
        """
        read = read or partial(reader.load, key=self.key, skipped=frozen)
        snapshot = self._newest_good(read, frozen)
        if snapshot is None and mirror.fetch_newest(self.run, self.spec, self.emit):
            snapshot = self._newest_good(read, frozen)
        if snapshot is None:
            self._refuse_to_start_over()
        # Weights of steps that are about to be trained again, perhaps to other values.
        undone = [step for step in self.steps() if step > (snapshot.step if snapshot else 0)]
        if undone and snapshot is None:
            self.emit(
                "restarted",
                message="The checkpoints hold weights only (checkpoint.weights_only), "
                "so training starts again from step 0.",
            )
        for step in undone:
            with suppress(OSError):
                self.checkpoint_dir.set_aside(step, "undone")
        return snapshot and replace(snapshot, progress=migrate_progress(snapshot.progress))

    def check(self) -> None:
        """Refuse a wrong key, or a run whose checkpoints are gone, before anything is written."""
        for step in self.steps()[-1:]:
            if key_id := self.checkpoint_dir.manifest(step).key_id:
                matching_key(self.key, key_id, self.checkpoint_dir.directory(step))
        if not self.checkpoint_dir.steps() and not self.spec.mirror:
            self._refuse_to_start_over()

    def _refuse_to_start_over(self) -> None:
        if damaged := self.checkpoint_dir.damaged():
            raise RunError(
                f"No checkpoint in {self.checkpoint_dir.path} is good, so the run cannot resume. "
                f"Set aside as damaged: {', '.join(path.name for path in damaged)}.\n"
                "Put a good copy back as step-N, or start again in a new run_dir."
            )
        saved = [
            row["step"] for row in read_rows(self.run.events) if row.get("contents") == "state"
        ]
        if saved:
            raise RunError(
                f"The run saved step {saved[-1]:,}, but {self.checkpoint_dir.path} no longer has a "
                "checkpoint to resume from.\nPut it back, or go on from its weights in a new "
                "run_dir, with model.init_from."
            )

    def _newest_good(self, read: Read, frozen: Collection[str]) -> Snapshot | None:
        # Nothing is moved until the search has ended: it may yet end in a wrong key.
        found, damaged = None, {}
        for step in reversed(self.checkpoint_dir.steps()):
            try:
                if (manifest := self.checkpoint_dir.manifest(step)).resumable:
                    directory = self.checkpoint_dir.directory(step)
                    _verify_own_files(directory, manifest, frozen)
                    found = read(directory, manifest)
                    break
            except Damaged as damage:
                damaged[step] = damage
        for step, reason in damaged.items():
            try:
                set_aside(self.checkpoint_dir, step, reason, self.emit)
            except OSError as error:
                raise RunError(
                    f"{self.checkpoint_dir.directory(step)} is damaged ({reason}) "
                    f"and cannot be set aside: {error.strerror}."
                ) from None
        return found


def _verify_own_files(directory: Path, manifest: Manifest, names: Collection[str]) -> None:
    """Verify the unshared files that hold these tensors: version 1 kept frozen ones in those."""
    tensors = (manifest.tensors[name] for name in names if name in manifest.tensors)
    for file in sorted({piece.file for tensor in tensors for piece in tensor.pieces}):
        if not manifest.is_frozen(file):
            verify_file(directory / file, manifest.files[file])
