"""The supervisor's side of the profiler."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from trainer.callbacks.observer import Observer
from trainer.callbacks.output_folder import OutputFolder
from trainer.callbacks.profiler.tracer import TOPIC
from trainer.schema.callbacks.monitors import ProfilerSpec

_TRACE_NAME = re.compile(r"rank-\d+-steps-\d+-(\d+)\.json")


class TraceWriter(Observer):
    """Joins the pieces of each rank's trace, and writes it to a file."""

    def __init__(self, spec: ProfilerSpec, files: OutputFolder, emit: Callable[..., None]) -> None:
        self._steps = range(spec.start, spec.start + spec.steps)
        self._files = files
        self._emit = emit
        self._pieces: defaultdict[int, bytearray] = defaultdict(bytearray)

    def on_start(self, step: int, last_step: int | None) -> None:
        """Remove the traces of undone steps, which are traced again and must not show twice."""
        self._pieces.clear()
        traced = False
        for path in self._files.folder.glob("rank-*.json"):
            if match := _TRACE_NAME.fullmatch(path.name):
                traced |= int(match[1]) in self._steps
                if int(match[1]) > step:
                    self._files.remove(path.name)
        if step >= self._steps[-1] and not traced:
            self._files.warn(
                f"Nothing is traced, as step {self._steps[-1]:,} is past. "
                f"Set callbacks.profiler.start above {step:,}"
            )

    def on_note(self, rank: int, topic: str, fields: Mapping[str, Any]) -> None:
        if topic != TOPIC:
            return
        if "piece" in fields:
            self._pieces[rank] += fields["piece"].encode()
            return
        trace = bytes(self._pieces.pop(rank, b""))
        if "failure" in fields:
            self._files.warn(fields["failure"])
        elif self._files.replace(fields["name"], trace):
            first, last, path = fields["first"], fields["last"], self._files.folder / fields["name"]
            message = f"The trace of steps {first:,} to {last:,} is in {path}."
            file = f"{path.parent.name}/{path.name}"
            self._emit("profiled", rank=rank, first=first, last=last, file=file, message=message)
