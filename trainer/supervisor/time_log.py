"""Where a run's time went, over all its launches: `timing.json`."""

import contextlib
import time
from collections import defaultdict

from trainer.rundir.files import read_json, write_json
from trainer.rundir.paths import RunDir
from trainer.state import Lap

_SECONDS_BETWEEN_WRITES = 10.0


class TimeLog:
    """It follows the leader, as the other ranks do the same at the same time."""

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
        """`seconds` from the command to the first group include what has been added so far."""
        self.add("starting", seconds - (sum(self._seconds.values()) - self._earlier))

    def write(self) -> None:
        self._written_at = time.monotonic()
        with contextlib.suppress(OSError):
            write_json(self._path, {name: round(s, 6) for name, s in self._seconds.items()})
