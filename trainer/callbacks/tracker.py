"""The supervisor's side of `callbacks.mlflow` and `callbacks.wandb`."""

import json
import select
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.callbacks.failures import Warn, reason_of
from trainer.callbacks.lineage import Lineage
from trainer.callbacks.observer import Observer
from trainer.process.children import HelperProcess
from trainer.rundir.files import write_json
from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.recorders import MlflowSpec, WandbSpec
from trainer.schema.secrets import without_credentials
from trainer.wording import excerpt

_UPDATE_SECONDS = 2.0
_LAST_UPDATE_PAUSES = (0.0, 0.5, 2.0)
"""Pauses before each try of the last update, which no later one would make up for."""
_SERVICES = {"mlflow": "MLflow", "wandb": "Weights & Biases"}


class Tracker(Observer):
    """Asks a helper process to update a service now and then, and waits for it only at the end.

    The helper is the package that is named after the callback. Its requests have the callback's
    keys, and `run_dir`, `id`, `name`, `params`, `facts` and `summary`.
    """

    def __init__(
        self, name: str, spec: MlflowSpec | WandbSpec, run: RunDir, lineage: Lineage, warn: Warn
    ) -> None:
        self._spec, self._service, self._sender = spec, _SERVICES[name], f"trainer.callbacks.{name}"
        self._warn = warn
        keys, identity, own = lineage.keys(), uuid.uuid4().hex, f"callbacks.{name}."
        try:
            identity = _stored(getattr(run, name), identity)
        except OSError as error:
            warn(f"A resume will start another {self._service} run ({reason_of(error)}).")
        self._request = spec.model_dump(mode="json") | {
            "run_dir": str(run.path),
            "id": identity,
            "name": spec.run_name or run.known_as.name,
            "params": {key: value for key, value in keys.items() if not key.startswith(own)},
            "facts": lineage.facts,
            "tags": lineage.keys(under=f"{own}tags."),
        }
        self._child = HelperProcess(self._sender)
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
                self._child, self._asked = HelperProcess(self._sender), False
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
            self._warn(f"{self._service} could not be brought up to date ({reason}).")


def _stored(path: Path, identity: str) -> str:
    """Store the run's id, or return an earlier one. So no kill can lead to two runs there."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError, AttributeError):
        return uuid.UUID(json.loads(path.read_bytes())["id"]).hex
    write_json(path, {"format": 1, "id": identity})
    return identity
