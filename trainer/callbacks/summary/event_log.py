"""TensorBoard's event files, which can be cut back like `metrics.jsonl`."""

import io
import re
import struct
import time
from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c
from tensorboard.summary.writer.record_writer import RecordWriter

_NAME = re.compile(r"events\.out\.tfevents\.(\d{10})\.train")
_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4


class EventKind(IntEnum):
    """The kinds of record. A step has at most one of each."""

    OPENING = 0
    ROW = 1
    WEIGHTS = 2
    GRADIENT_NORM = 3
    INPUTS = 4
    LINEAGE = 5
    RESULT = 6
    GRAPH = 7


def kind_of(event: Event) -> EventKind:
    """Tell a record's kind. A summary's is its first tag's section, so it needs no index file."""
    if event.HasField("graph_def"):
        return EventKind.GRAPH
    if not event.summary.value:
        return EventKind.OPENING
    return EventKind.__members__.get(
        event.summary.value[0].tag.partition("/")[0].upper(), EventKind.ROW
    )


@dataclass
class _EventFile:
    """The index of one event file: each record's end, step and kind."""

    path: Path
    ends: "array[int]" = field(default_factory=lambda: array("q"))
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    kinds: bytearray = field(default_factory=bytearray)

    @property
    def size(self) -> int:
        return self.ends[-1] if self.ends else 0

    def note(self, length: int, step: int, kind: int) -> None:
        self.ends.append(self.size + length)
        self.steps.append(step)
        self.kinds.append(kind)

    def cut(self, step: int, redone: Collection[EventKind]) -> bool:
        steps, kinds = np.array(self.steps), np.array(self.kinds)
        stale = (steps > step) | (steps == step) & np.isin(kinds, list(redone))
        stale &= kinds != EventKind.OPENING
        if not stale.any():
            return False
        first, ends = int(stale.argmax()), self.ends[:]
        del self.ends[first:], self.steps[first:], self.kinds[first:]
        with self.path.open("r+b") as file:
            # Ranks report side by side, so a record that stays may follow one that goes.
            kept = []
            for at in first + np.flatnonzero(~stale[first:]):
                file.seek(ends[at - 1])
                kept.append((file.read(ends[at] - ends[at - 1]), steps[at], kinds[at]))
            file.truncate(file.seek(self.size))
            for record, its_step, kind in kept:
                file.write(record)
                self.note(len(record), its_step, kind)
        return True


class EventLog:
    """Appends to the event files, and cuts them back after a rollback.

    After an `OSError` it must not be used again. What it wrote before stays readable.
    """

    def __init__(self, directory: Path) -> None:
        directory.mkdir(exist_ok=True)
        self._directory = directory
        paths = sorted(path for path in directory.iterdir() if _NAME.fullmatch(path.name))
        self._files = [_indexed(path) for path in paths]
        self._unwritten = io.BytesIO()
        self._records = RecordWriter(self._unwritten)
        self._open = False

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files)

    def latest(self, kind: EventKind) -> int:
        """Return the step of the last record of this kind, or -1."""
        for file in reversed(self._files):
            if (at := file.kinds.rfind(kind)) >= 0:
                return file.steps[at]
        return -1

    def go_on_from(self, step: int, redone: Collection[EventKind] = ()) -> None:
        """Drop all that comes after `step`, and the `redone` kinds of `step` itself."""
        self.flush()
        changed = [file.cut(step, redone) for file in self._files]
        if self._open and not any(changed):
            return
        # A live TensorBoard has read past the cut. It takes up a new file, whose start makes it
        # forget the undone steps.
        last = int(self._files[-1].path.name.split(".")[3]) if self._files else 0
        name = f"events.out.tfevents.{max(int(time.time()), last + 1):010}.train"
        self._files.append(_EventFile(self._directory / name))
        self._open = True
        self.add(Event(file_version="brain.Event:2"))
        self.add(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, event: Event) -> None:
        event.wall_time = time.time()
        start = self._unwritten.tell()
        self._records.write(event.SerializeToString())
        self._files[-1].note(self._unwritten.tell() - start, event.step, kind_of(event))

    def flush(self) -> None:
        if self._unwritten.tell():
            with self._files[-1].path.open("ab") as file:
                file.write(self._unwritten.getvalue())
            self._unwritten.truncate(self._unwritten.seek(0))


def _indexed(path: Path) -> _EventFile:
    """Index a file's records, and remove a torn end."""
    found, size = _EventFile(path), path.stat().st_size
    with path.open("r+b") as file:
        for length, event in _whole_records(file, size):
            found.note(length, event.step, kind_of(event))
        if found.size < size:
            file.truncate(found.size)
    return found


def _whole_records(file: io.BufferedIOBase, left: int) -> Iterator[tuple[int, Event]]:
    while left >= _HEADER.size:
        length, checksum = _HEADER.unpack(file.read(_HEADER.size))
        whole = _HEADER.size + length + _FOOTER_BYTES
        if whole > left or checksum != _checksum_of(length):
            return
        try:
            yield whole, Event.FromString(file.read(length + _FOOTER_BYTES)[:length])
        except DecodeError:
            return
        left -= whole


@cache
def _checksum_of(length: int) -> int:
    return int(masked_crc32c(struct.pack("<Q", length)))
