"""The supervisor's side of `callbacks.summary`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from trainer.callbacks.failures import Warn, reason_of
from trainer.callbacks.lineage import Lineage
from trainer.callbacks.observer import Observer
from trainer.callbacks.summary import collector, samples, values
from trainer.callbacks.summary.event_log import EventKind, EventLog, kind_of
from trainer.data import Dataset
from trainer.rundir.logs import read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.callbacks.recorders import SummarySpec

_FLUSH_SECONDS = 0.5
_FRAME_BYTES = 25
"""A record's length, checksums and time."""


class SummaryWriter(Observer):
    """Writes the event files.

    It gives up on an error, and the next launch catches up on scalars.
    """

    def __init__(
        self,
        spec: SummarySpec,
        run: RunDir,
        dataset: Dataset,
        origins: Sequence[Summary.Value],
        graph: bytes | None,
        warn: Warn,
    ) -> None:
        self._spec = spec
        self._run = run
        self._directory = run.tensorboard
        self._dataset = dataset
        self._origins = origins
        self._graph = graph
        self._warn = warn
        self._log: EventLog | None = None
        self._started = False
        self._flushed_at = 0.0
        with self._writing():
            self._log = EventLog(self._directory)

    def on_start(self, step: int, last_step: int | None) -> None:
        if (log := self._log) is None:
            return
        first, self._started = not self._started, True
        # A run that starts over may do so under another config, and so keeps nothing.
        redone = [EventKind.LINEAGE, EventKind.RESULT] if step else list(EventKind)
        with self._writing():
            log.go_on_from(step, redone if first else ())
        if self._graph and log.latest(EventKind.GRAPH) < 0:
            self._add(Event(graph_def=self._graph))
        if first or log.latest(EventKind.LINEAGE) < 0:
            self._record(step, self._origins)
        if first and self._spec.scalars:
            written = log.latest(EventKind.ROW)
            for row in read_rows(self._run.metrics):
                if row.get("step", 0) > written:
                    self.on_row(row)

    def on_row(self, row: Mapping[str, Any]) -> None:
        if self._spec.scalars and self._log:
            self._record(row["step"], values.scalars({k: row[k] for k in row if k != "step"}))

    def on_note(self, rank: int, topic: str, fields: Mapping[str, Any]) -> None:
        if topic != collector.TOPIC or not self._log:
            return
        if "rows" in fields:
            shown = samples.show(self._dataset, fields["rows"])
        elif "weights" in fields:
            shown = values.histograms(fields["weights"], "weights/")
        else:
            shown = values.scalars(fields["norms"], "gradient_norm/")
            shown += values.histograms(fields["gradients"], "gradients/")
        self._record(fields["step"], shown)

    def on_tick(self) -> None:
        if (now := time.monotonic()) - self._flushed_at > _FLUSH_SECONDS:
            self._flushed_at = now
            self._flush()

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["event"] == "checkpoint_saved":
            self._flush()

    def on_end(self, summary: Mapping[str, Any]) -> None:
        if summary["status"] == "finished" and self._spec.scalars:
            self._record(summary["steps"], values.scalars(summary["metrics"], "result/"))

    def close(self) -> None:
        self._flush()

    def _flush(self) -> None:
        if self._log:
            with self._writing():
                self._log.flush()

    def _record(self, step: int, shown: Sequence[Summary.Value]) -> None:
        if shown:
            self._add(Event(step=step, summary=Summary(value=shown)))

    def _add(self, event: Event) -> None:
        log, limit = self._log, self._spec.max_bytes
        # A new group repeats what it says of the step that it starts from.
        if not log or not self._started or event.step <= log.latest(kind_of(event)):
            return
        if limit and log.size + event.ByteSize() + _FRAME_BYTES > limit:
            self._warn(f"The event files have reached max_bytes={limit}; more is left out.")
        else:
            log.add(event)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._log = None
            self._warn(f"{self._directory} cannot be written to ({reason_of(error)}).")


def describe_origins(lineage: Lineage | None, pipeline: Sequence[str]) -> list[Summary.Value]:
    """Encode the run's lineage and data pipeline for the text dashboard."""
    shown = []
    if lineage:
        facts = lineage.facts | lineage.keys(under="callbacks.summary.fields.")
        shown.append(values.table("lineage/run", list(facts.items())))
        shown.append(values.verbatim("lineage/config", lineage.config))
    if pipeline:
        shown.append(values.verbatim("lineage/pipeline", "\n".join(pipeline)))
    return shown
