"""The series, and when they are published."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from trainer.callbacks.observer import Observer
from trainer.callbacks.output_folder import OutputFolder
from trainer.callbacks.prometheus.endpoint import Endpoint
from trainer.rundir.logs import read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.monitors import PrometheusSpec
from trainer.state import Lap

_ENDPOINT_SECONDS = 0.25
_STATUSES = ("running", "finished", "stopped", "failed")
_HELP = {
    "status": "1 for the status that the run has.",
    "step": "Steps completed.",
    "last_step": "The step at which the run will end.",
    "epoch": "The epoch of the latest step.",
    "step_seconds": "The mean time of a step in the latest sink.",
    "progress_timestamp_seconds": "When a step was last completed.",
    "learning_rate": "The latest logged learning rate.",
    "metric": "The latest value of each metric.",
    "checkpoint_step": "The step of the latest checkpoint.",
    "faults_total": "Faults of the run, over all its launches.",
    "step_flops": "Operations in a step, without (model) and with (hardware) recomputation.",
    "flops_utilization_ratio": "MFU (model) and HFU (hardware) of this launch.",
    "rank_seconds_total": "Where each rank's time in sinks went, in this launch.",
    "straggler": "1 while a rank holds the others up.",
}

Sample = tuple[str, dict[str, str], float | None]


class Exporter(Observer, Collector):
    """Keeps the run's latest numbers, and publishes them to a file and an endpoint."""

    def __init__(
        self,
        spec: PrometheusSpec,
        run: RunDir,
        others: Sequence[Observer],
        file: tuple[OutputFolder, str] | None,
        endpoint: Endpoint | None,
    ) -> None:
        """`others` are the monitors whose findings it passes on."""
        self._every = spec.every.amount
        self._labels = {"run": str(run.known_as), **spec.labels}
        self._others = others
        self._file = file
        self._endpoint = endpoint
        self._status = "running"
        self._gauges: dict[str, float | None] = {}
        self._faults = 0
        self._logged: dict[str, tuple[int, float]] = {}
        """By name, the latest value and its step."""
        self._next_write = self._next_page = 0.0
        for event in read_rows(run.events):
            self.on_event(event)

    def on_start(self, step: int, last_step: int | None) -> None:
        self._gauges |= {"step": step, "last_step": last_step}
        self._logged = {name: entry for name, entry in self._logged.items() if entry[0] <= step}

    def on_lap(self, lap: Lap) -> None:
        self._gauges |= {
            "step": lap.step,
            "epoch": lap.epoch,
            "step_seconds": lap.seconds / lap.steps,
            "progress_timestamp_seconds": time.time(),
        }

    def on_row(self, row: Mapping[str, Any]) -> None:
        for name, value in row.items():
            # None stands for a value that is not finite, which must not leave an older one showing.
            if (name == "lr" or "/" in name) and isinstance(value, int | float | None):
                self._logged[name] = row["step"], math.nan if value is None else value

    def on_event(self, event: Mapping[str, Any]) -> None:
        self._faults += event.get("event") == "fault"
        if event.get("event") == "checkpoint_saved":
            self._gauges["checkpoint_step"] = event.get("step")

    def on_tick(self) -> None:
        now = time.monotonic()
        if self._endpoint and now >= self._next_page:
            self._next_page = now + _ENDPOINT_SECONDS
            self._endpoint.publish(self._page())
        if now >= self._next_write:
            self._next_write = now + self._every
            self._write()

    def on_end(self, summary: Mapping[str, Any]) -> None:
        self._status = summary["status"]
        self._gauges |= {"step": summary["steps"], "checkpoint_step": summary["saved_step"]}
        self.on_row({**summary["metrics"], "step": summary["steps"]})

    def close(self) -> None:
        if self._status == "running":
            self._status = "failed"  # it has ended without a summary
        self._write()
        if self._endpoint:
            self._endpoint.close()

    def collect(self) -> list[Metric]:
        families: dict[str, Metric] = {}
        for name, labels, value in self._samples():
            if value is None:
                continue
            if name not in families:
                kind = "counter" if name.endswith("_total") else "gauge"
                families[name] = Metric(f"train_{name.removesuffix('_total')}", _HELP[name], kind)
            texts = {key: _encodable(text) for key, text in (self._labels | labels).items()}
            families[name].add_sample(f"train_{name}", texts, value)
        return list(families.values())

    def _samples(self) -> Iterator[Sample]:
        yield from (("status", {"status": s}, float(s == self._status)) for s in _STATUSES)
        yield from ((name, {}, value) for name, value in self._gauges.items())
        yield "faults_total", {}, self._faults
        for name, (_, value) in self._logged.items():
            yield (
                ("learning_rate", {}, value) if name == "lr" else ("metric", {"name": name}, value)
            )
        found = {key: value for other in self._others for key, value in other.additions().items()}
        if flops := found.get("flops"):
            for kind, ratio in (("model", "mfu"), ("hardware", "hfu")):
                yield "step_flops", {"kind": kind}, flops[f"{kind}_flops"]
                yield "flops_utilization_ratio", {"kind": kind}, flops[ratio]
        for account in found.get("cluster", {}).get("ranks", ()):
            rank = {"rank": str(account["rank"])}
            yield "straggler", rank, float(account["straggling"])
            for phase in ("compute", "wait", "data"):
                yield "rank_seconds_total", rank | {"phase": phase}, account[f"{phase}_seconds"]

    def _page(self) -> bytes:
        return generate_latest(self)

    def _write(self) -> None:
        if self._file:
            output_folder, name = self._file
            output_folder.replace(name, self._page())


def _encodable(text: str) -> str:
    """Escape what is not UTF-8, as in some paths."""
    return text.encode(errors="backslashreplace").decode()
