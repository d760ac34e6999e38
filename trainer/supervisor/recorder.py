"""Writing a run's logs, and accounting for its time."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.callbacks.observer import Observer
from trainer.console.screen import Screen
from trainer.errors import RunError
from trainer.rundir.files import read_json, write_json
from trainer.rundir.lock import check_in_place, with_known_paths
from trainer.rundir.logs import JsonLog, Row, read_rows
from trainer.rundir.paths import RunDir
from trainer.schema.redaction import redacted
from trainer.state import Lap
from trainer.supervisor.policy import Fault

_FULL_DISK_SIGNS = ("No space left", "quota exceeded", "File too large")
_ROUTINE_EVENTS = {"resumed", "config_changed", "host_joined", "lr_reduced"}


@dataclass
class _Outage:
    """The time from a fault until training makes progress again."""

    noticed_at: float
    reached_step: int
    resumed_step: int | None = None
    origin: str | None = None


class Recorder:
    """The only writer of `events.jsonl` and `metrics.jsonl`. It also calls the observers."""

    def __init__(self, run: RunDir, screen: Screen, quiet: bool = False) -> None:
        self.screen = screen
        self.time_log = TimeLog(run)
        self._silent_events = _ROUTINE_EVENTS if quiet else set()
        self.observers: Sequence[Observer] = ()
        self.step = 0
        """The latest completed step that any rank has told of."""
        earlier = list(read_rows(run.events))
        self.faults = sum(row.get("event") == "fault" for row in earlier)
        self._injected = [row.get("entry") for row in earlier if row.get("event") == "injected"]
        self._run = run
        self._events = JsonLog(run.events)
        self._metrics = JsonLog(run.metrics)
        self._logged_step = 0
        self._first_step: int | None = None
        self._began_at = self._lap_at = 0.0
        self._step_seconds = self._lost_seconds = 0.0
        self._outage: _Outage | None = None
        self._unsaved_since: float | None = None

    @property
    def recovering(self) -> bool:
        return self._outage is not None

    def event(self, event: str, /, **fields: Any) -> None:
        """Log an event, and print its `message` if it has one."""
        fields |= {
            k: redacted(with_known_paths(v)) for k, v in fields.items() if isinstance(v, str)
        }
        row = {"time": time.time(), "event": event, **fields}
        self._events.append([row])
        if "message" in fields and event not in self._silent_events:
            self.screen.say(fields["message"])
        for observer in self.observers:
            observer.on_event(row)
        if event in ("checkpoint_failed", "checkpoint_saved"):
            self._track_saving(event == "checkpoint_saved", fields)

    def claim(self, entry: Mapping[str, Any]) -> bool:
        """Mark an injected fault as fired. False if it already was, in this launch or before."""
        if entry in self._injected:
            return False
        self._injected.append(entry)
        self.event("injected", entry=entry)
        return True

    def fault(self, fault: Fault) -> None:
        self.faults += 1
        self.event("fault", **fault.fields(), message=f"Fault: {fault}")
        if self._first_step is not None:
            self._outage = self._outage or _Outage(time.monotonic(), self.step)

    def joined(self, step: int, settled: bool, origin: str, last_step: int | None) -> None:
        """Record that a group starts from `step`, and drop the rows of steps that were undone."""
        self._logged_step = step if settled and step else step - 1  # step 0 is scored anew
        self._metrics.cut(lambda row: row.get("step", 0) <= self._logged_step)
        if self._first_step is None:
            self._first_step = step
            self._began_at = self._lap_at = time.monotonic()
            if step:
                self.event("resumed", step=step, message=f"Resuming from step {step:,}.")
        if outage := self._outage:
            outage.reached_step = max(outage.reached_step, self.step)
            outage.resumed_step, outage.origin = step, origin
        self.step = step
        for observer in self.observers:
            observer.on_start(step, last_step)

    def steps(self, rows: list[Row], lap: Lap | None, regrouped: bool) -> None:
        """Log a rank's new rows and lap. Every rank reports, so that no row dies with one."""
        if lap and lap.step > self.step:
            if regrouped:
                self.end_outage()
            self.step, self._lap_at = lap.step, time.monotonic()
            self._step_seconds = lap.seconds / lap.steps
            for observer in self.observers:
                observer.on_lap(lap)
        if rows := [row for row in rows if row["step"] > self._logged_step]:
            self._logged_step = rows[-1]["step"]
            self._metrics.append(rows)
            for row in rows:
                for observer in self.observers:
                    observer.on_row(row)

    def rank_lap(self, rank: int, lap: Lap) -> None:
        if rank == 0:
            self.time_log.add_lap(lap)
        for observer in self.observers:
            observer.on_rank_lap(rank, lap)

    def note(self, rank: int, topic: str, fields: Mapping[str, Any]) -> None:
        for observer in self.observers:
            observer.on_note(rank, topic, fields)

    def tick(self) -> None:
        for observer in self.observers:
            observer.on_tick()

    def end_outage(self) -> None:
        """Log the `recovered` event, if a group has resumed since the last fault."""
        outage = self._outage
        if outage is None or outage.resumed_step is None:
            return
        self._outage, now = None, time.monotonic()
        lost, seconds = max(outage.reached_step - outage.resumed_step, 0), now - outage.noticed_at
        self._lost_seconds += now - self._lap_at + lost * self._step_seconds
        self.time_log.add("recovering", now - self._lap_at)
        self.event(
            "recovered",
            step=outage.resumed_step,
            steps_lost=lost,
            seconds=seconds,
            source=outage.origin,
            message=f"Recovered in {seconds:.2f} s from step {outage.resumed_step:,} "
            f"({outage.origin}); steps lost: {lost:,}.",
        )

    def check_directory(self) -> None:
        """Raise `RunError` if the run directory was moved: another run may be at its path."""
        try:
            check_in_place(self._run)
        except RunError:
            self.observers = ()  # some write elsewhere, under a name taken from the path
            raise

    def sync(self) -> None:
        self._metrics.sync()

    def speed(self) -> dict[str, float | None]:
        """Return this launch's speed and goodput, from its first step to its last."""
        seconds = self._lap_at - self._began_at
        if self._first_step is None or seconds <= 0:
            return {"steps_per_second": None, "goodput": None}
        return {
            "steps_per_second": max(self.step - self._first_step, 0) / seconds,
            "goodput": max(1 - self._lost_seconds / seconds, 0.0),
        }

    def close_observers(self, summary: Mapping[str, Any] | None = None) -> None:
        observers, self.observers = self.observers, ()
        for observer in observers:
            if summary is not None:
                observer.on_end(summary)
            observer.close()

    def close(self) -> None:
        self.close_observers()
        self._metrics.close()
        self._events.close()

    def _track_saving(self, saved: bool, fields: Mapping[str, Any]) -> None:
        """Log a stretch of failed saves as one fault, which the next good save ends."""
        step, now = fields["step"], time.monotonic()
        if saved and self._unsaved_since is not None:
            self.event("recovered", step=step, steps_lost=0, seconds=now - self._unsaved_since)
            self._unsaved_since = None
        elif not saved and self._unsaved_since is None:
            self._unsaved_since = now
            self.faults += 1
            full = any(sign in fields["reason"] for sign in _FULL_DISK_SIGNS)
            self.event("fault", kind="disk_full" if full else "write_error", rank=0, step=step)


_SECONDS_BETWEEN_WRITES = 10.0


class TimeLog:
    """Keeps `timing.json`: where a run's time went, over all its launches.

    It follows rank 0, as the other ranks do the same at the same time.
    """

    def __init__(self, run: RunDir) -> None:
        self._path = run.timing
        self._seconds: dict[str, float] = defaultdict(float)
        with contextlib.suppress(ValueError, TypeError):
            stored = read_json(self._path)
            self._seconds |= {name: float(seconds) for name, seconds in stored.items()}
        self._earlier = sum(self._seconds.values())
        self._written_at = time.monotonic()

    def add(self, activity: str, seconds: float) -> None:
        self._seconds[activity] += max(seconds, 0.0)

    def add_lap(self, lap: Lap) -> None:
        self.add("training", lap.seconds - lap.data_seconds - lap.wait_seconds)
        self.add("data", lap.data_seconds)
        self.add("waiting", lap.wait_seconds)
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self.write()

    def add_start(self, seconds: float) -> None:
        """Record the time from the command to the first group, less what is already added."""
        self.add("starting", seconds - (sum(self._seconds.values()) - self._earlier))

    def write(self) -> None:
        self._written_at = time.monotonic()
        with contextlib.suppress(OSError):
            write_json(self._path, {name: round(s, 6) for name, s in self._seconds.items()})
