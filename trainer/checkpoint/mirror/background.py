"""Keeping the mirror up to date while training goes on."""

import threading

from trainer.checkpoint.mirror.operations import with_retries
from trainer.checkpoint.mirror.remote import open_remote
from trainer.checkpoint.mirror.upload import Uploader
from trainer.checkpoint.writer import Emit
from trainer.errors import InputError, RunError
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec


class BackgroundUploader:
    """Updates the mirror in a thread. Saves that come faster than it can are skipped."""

    def __init__(self, run: RunDir, spec: CheckpointSpec, emit: Emit) -> None:
        assert spec.mirror
        self._location = spec.mirror
        self._run = run
        self._spec = spec
        self._emit = emit
        self._uploader: Uploader | None = None
        self._changed = threading.Condition()
        self._behind = False
        self._closing = False
        self._thread = threading.Thread(target=self._follow, name="mirror", daemon=True)
        self._thread.start()

    def notify(self) -> None:
        """Ask for an update: there is a new checkpoint, and the logs on disk reach as far."""
        with self._changed:
            self._behind = True
            self._changed.notify()

    def close(self) -> None:
        """Return once the mirror has caught up or has failed to."""
        with self._changed:
            self._closing = True
            self._changed.notify()
        self._thread.join()

    def _follow(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._behind or self._closing)
                if not self._behind:
                    return
                self._behind = False
            try:
                with_retries(self._upload, self._location)
            except (RunError, InputError) as error:
                report_failure(error, self._emit)
                # A stop must not sit through the same outage twice.
                if self._closing:
                    return

    def _upload(self) -> None:
        if self._uploader is None:
            remote = open_remote(self._location)
            self._uploader = Uploader(self._run, remote, self._spec, self._emit)
        self._uploader.update()


def report_failure(error: RunError | InputError, emit: Emit) -> None:
    emit("mirror_failed", message=f"{error} The run directory is not affected.")
