"""A run's checkpoints, as the process that trains sees them."""

from contextlib import suppress
from typing import Any

from trainer.checkpoint import mirror, reader
from trainer.checkpoint.damage import Damaged
from trainer.checkpoint.encryption import optional_key
from trainer.checkpoint.shelf import Shelf
from trainer.checkpoint.writer import Emit, set_aside
from trainer.errors import RunError
from trainer.rundir.paths import RunDir
from trainer.spec.checkpoint import CheckpointSpec
from trainer.state import Snapshot


class CheckpointStore:
    """Making one writes nothing, and of its methods only `restore` may."""

    def __init__(self, run: RunDir, spec: CheckpointSpec, emit: Emit) -> None:
        self.run = run
        self.spec = spec
        self.emit = emit
        self.key = optional_key(spec.key_file)
        self.shelf = Shelf(run.checkpoints)

    def steps(self) -> list[int]:
        """The steps that have a checkpoint with a sound manifest, ascending."""
        return list(self.shelf.labels())

    def newest_progress(self) -> dict[str, Any] | None:
        """The progress that `restore` will give, unless it finds that checkpoint damaged."""
        for step in reversed(self.shelf.steps()):
            with suppress(Damaged):
                if (manifest := self.shelf.manifest(step)).resumable:
                    return manifest.progress
        return None

    def restore(self) -> Snapshot | None:
        """The newest good state; None only if the run never stored one. Sets damage aside."""
        snapshot = self._newest_good()
        if snapshot is None and mirror.fetch_newest(self.run, self.spec, self.emit):
            snapshot = self._newest_good()
        if snapshot is not None:
            return snapshot
        if damaged := self.shelf.damaged():
            raise RunError(
                f"No checkpoint in {self.shelf.path} is good, so the run cannot be resumed. "
                f"Set aside as damaged: {', '.join(path.name for path in damaged)}.\n"
                "Put a good copy back as step-N, or remove these to train from the start."
            )
        if self.shelf.steps():
            self.emit(
                "restarted",
                message="The checkpoints hold weights only (checkpoint.weights_only), "
                "so training starts again from step 0.",
            )
        return None

    def _newest_good(self) -> Snapshot | None:
        # Nothing is moved until the search has ended: it may yet end in a wrong key.
        found, damaged = None, {}
        for step in reversed(self.shelf.steps()):
            try:
                if (manifest := self.shelf.manifest(step)).resumable:
                    found = reader.load(self.shelf.directory(step), manifest, self.key)
                    break
            except Damaged as damage:
                damaged[step] = damage
        for step, reason in damaged.items():
            try:
                set_aside(self.shelf, step, reason, self.emit)
            except OSError as error:
                raise RunError(
                    f"{self.shelf.directory(step)} is damaged ({reason}) "
                    f"and cannot be set aside: {error.strerror}."
                ) from None
        return found
