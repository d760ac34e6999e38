"""The supervisor's side of `callbacks.mlflow`."""

import json
import select
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from trainer.callbacks.failures import Warn, reason_of
from trainer.callbacks.lineage import Lineage
from trainer.callbacks.observer import Observer
from trainer.process.children import HelperProcess
from trainer.rundir.files import write_json
from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.recorders import MlflowSpec
from trainer.schema.secrets import without_credentials
from trainer.wording import excerpt

_UPDATE_SECONDS = 2.0
_LAST_UPDATE_PAUSES = (0.0, 0.5, 2.0)
"""Pauses before each try of the last update, which no later one would make up for."""
_SENDER = "trainer.callbacks.mlflow"


class Tracker(Observer):
    """Asks a helper process to update MLflow now and then, and waits for it only at the end."""

    def __init__(self, spec: MlflowSpec, run: RunDir, lineage: Lineage, warn: Warn) -> None:
        self._spec = spec
        self._warn = warn
        keys, identity = lineage.keys(), uuid.uuid4().hex
        try:
            identity = _stored(run, identity)
        except OSError as error:
            warn(f"A resume will start another MLflow run ({reason_of(error)}).")
        self._request = {
            "run_dir": str(run.path),
            "id": identity,
            "tracking_uri": spec.tracking_uri,
            "experiment": spec.experiment,
            "name": spec.run_name or run.known_as.name,
            "params": {k: v for k, v in keys.items() if not k.startswith("callbacks.mlflow.")},
            "tags": lineage.facts | lineage.keys(under="callbacks.mlflow.tags."),
            "artifacts": spec.artifacts,
        }
        self._child = HelperProcess(_SENDER)
        self._asked = False
        self._error: str | None = None
        """The error in the latest answer."""
        self._due_at: float | None = None
        self._failed = False

    def on_start(self, step: int, last_step: int | None) -> None:
        """Begin the updates. Until now, `metrics.jsonl` may hold steps that will be undone."""
        self._due_at = self._due_at or time.monotonic()

    def on_tick(self) -> None:
        if self._due_at is None or time.monotonic() < self._due_at:
            return
        self._due_at = time.monotonic() + _UPDATE_SECONDS
        # A signal to the whole process group may have ended the child. The end starts another.
        with suppress(OSError):
            if self._asked and self._answered(time.monotonic()) and self._error:
                self._fail(self._error)
            if not self._asked:
                self._ask(None)

    def on_end(self, summary: Mapping[str, Any]) -> None:
        deadline = time.monotonic() + self._spec.timeout.amount
        try:
            with suppress(OSError):
                if self._asked:
                    self._answered(deadline)
            if not self._child.alive:
                self._child.close()
                self._child, self._asked = HelperProcess(_SENDER), False
            if reason := self._send_last(summary, deadline):
                self._fail(reason)
        except OSError as error:
            self._fail(reason_of(error))

    def close(self) -> None:
        self._child.close()

    def _send_last(self, summary: Mapping[str, Any], deadline: float) -> str | None:
        """Send the final update, and return why that failed, if it did."""
        for pause in _LAST_UPDATE_PAUSES:
            if self._asked or time.monotonic() + pause >= deadline:
                break
            time.sleep(pause)
            self._ask(summary)
            if self._answered(deadline) and not self._error:
                return None
        return self._error or f"it was not done within timeout={self._spec.timeout}"

    def _ask(self, summary: Mapping[str, Any] | None) -> None:
        requests = self._child.process.stdin
        assert requests
        requests.write(json.dumps(self._request | {"summary": summary}).encode() + b"\n")
        requests.flush()
        self._asked = True

    def _answered(self, deadline: float) -> bool:
        replies = self._child.process.stdout
        assert replies
        if not select.select([replies], [], [], max(deadline - time.monotonic(), 0))[0]:
            return False
        if not (line := replies.readline()).endswith(b"\n"):
            raise OSError(0, f"its sender ended with status {self._child.process.wait()}")
        self._asked = False
        reason = json.loads(line)["answer"]
        self._error = reason and excerpt(without_credentials(reason), 300)
        return True

    def _fail(self, reason: str) -> None:
        if not self._failed:
            self._failed = True
            self._warn(f"MLflow could not be brought up to date ({reason}).")


def _stored(run: RunDir, identity: str) -> str:
    """Store the run's id, or return an earlier one. So no kill can lead to two MLflow runs."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return uuid.UUID(json.loads(run.mlflow.read_bytes())["id"]).hex
    write_json(run.mlflow, {"format": 1, "id": identity})
    return identity
