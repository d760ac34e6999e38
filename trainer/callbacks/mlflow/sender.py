"""Bringing one MLflow run up to date with a run directory."""

import hashlib
import itertools
import json
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from trainer.callbacks.mlflow.client import RetryingClient
from trainer.rundir.files import finite_or_none
from trainer.rundir.logs import LogFollower
from trainer.rundir.paths import RunDir

_ID_TAG = "train.id"
_STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_METRICS_AT_ONCE = 1000
_LONGEST_NAME = 240
_LONGEST_VALUE = 500
_SECRET = re.compile("TOKEN|PASSWORD|SECRET|TRACKING_URI")


class Sender:
    """Answers the tracker's requests, in the helper process."""

    def __init__(self) -> None:
        self._run: _MlflowRun | None = None

    def answer(self, request: dict[str, Any], emit: object) -> str | None:
        """Send what is new, and return why that failed, if it did."""
        try:
            self._run = self._run or _MlflowRun(request)
            self._run.send_new_rows()
            if request["summary"]:
                self._run.finish(request["summary"], request["artifacts"])
        except Exception as error:
            self._run = None
            reason = f"{type(error).__name__}: {error}"
            for name, value in os.environ.items():
                if value and _SECRET.search(name):
                    reason = reason.replace(value, f"${name}")
            return reason
        return None


class _MlflowRun:
    """The MLflow run of one run directory, and how much of `metrics.jsonl` it has been sent."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._directory = RunDir(request["run_dir"])
        self._client = client = RetryingClient(request["tracking_uri"])
        experiment = self._experiment(request["experiment"])
        found = client.search_runs([experiment], f"tags.`{_ID_TAG}` = '{request['id']}'")
        run = found[0] if found else client.create_run(experiment, tags={_ID_TAG: request["id"]})
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING", request["name"])
        self._sent = {metric.key: metric.step for metric in run.data.to_proto().metrics}
        self._log = LogFollower(self._directory.metrics)

        # MLflow lets no param change, so a key that was changed on resume becomes a tag.
        params, first = _tidy(request["params"]), run.data.params
        changed = {
            f"changed.{key}": value
            for key, value in params.items()
            if first.get(key, value) != value or f"changed.{key}" in run.data.tags
        }
        client.log_batch(
            self._id,
            params=[Param(key, value) for key, value in params.items() if key not in first],
            tags=[
                RunTag(*tag)
                for tag in (_tidy(request["facts"] | request["tags"]) | changed).items()
            ],
        )

    def _experiment(self, name: str) -> str:
        if self._client.get_experiment_by_name(name) is None:
            with suppress(MlflowException):  # another point of a sweep may have been faster
                self._client.create_experiment(name)
        if experiment := self._client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        return str(self._client.create_experiment(name))

    def send_new_rows(self) -> None:
        self._send(
            metric for row in self._log.new_rows() for metric in self._unsent(row.pop("step"), row)
        )

    def finish(self, summary: Mapping[str, Any], artifacts: bool) -> None:
        if summary["status"] == "finished":
            results = {f"result/{name}": value for name, value in summary["metrics"].items()}
            self._send(self._unsent(summary["steps"], results))
        self._client.set_tag(self._id, "exact", json.dumps(summary["exact"]))
        try:
            if artifacts:
                self._client.log_dict(self._id, finite_or_none(summary), "summary.json")
                for path in filter(Path.is_file, self._artifacts()):
                    self._client.log_artifact(self._id, str(path))
        finally:
            self._client.set_terminated(self._id, _STATUSES[summary["status"]])

    def _artifacts(self) -> list[Path]:
        run = self._directory
        result = run.path.glob(f"{run.model.name}*")
        return [run.config, run.preprocessing, run.metrics, run.landscape, *result]

    def _unsent(self, step: int, numbers: Mapping[str, Any]) -> Iterator[Metric]:
        """Yield the values that MLflow lacks. It removes none, so a redone step is skipped."""
        now = int(time.time() * 1000)
        for key, value in zip(metric_keys(numbers), numbers.values(), strict=True):
            if isinstance(value, int | float) and step > self._sent.get(key, -1):
                self._sent[key] = step
                yield Metric(key, value, now, step)

    def _send(self, metrics: Iterable[Metric]) -> None:
        rest = iter(metrics)
        while batch := list(itertools.islice(rest, _METRICS_AT_ONCE)):
            self._client.log_batch(self._id, metrics=batch)


def metric_keys(names: Collection[str]) -> list[str]:
    """Return a key that MLflow accepts for each name, with no two alike.

    A name that had to change ends in a hash of itself. So does `a` beside `a/b`, as a file store
    would need a file and a folder of one name.
    """
    folders = {name[:at] for name in names for at, char in enumerate(name) if char == "/"}
    keys = []
    for name in names:
        whole = name.encode(errors="backslashreplace")
        key = _name(whole[:_LONGEST_NAME].decode(errors="ignore"))
        fits = key == name and name not in folders
        keys.append(key if fits else f"{key}-{hashlib.sha256(whole).hexdigest()[:6]}")
    return keys


def _name(text: str) -> str:
    """Replace what MLflow refuses in a name. Its stores take names for paths."""
    return re.sub(r"[^\w./ -]|^[./]|/(?=[./]|$)", "_", text[:_LONGEST_NAME])


def _tidy(fields: Mapping[str, str]) -> dict[str, str]:
    return {_name(key.replace("/", "_")): value[:_LONGEST_VALUE] for key, value in fields.items()}
