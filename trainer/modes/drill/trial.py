"""One supervised run, in a directory that is gone afterwards."""

import hashlib
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.builder.plan import Plan
from trainer.callbacks.observer import Observer
from trainer.checkpoint.result import result_path
from trainer.console.screen import Screen
from trainer.process.channel import LOOPBACK
from trainer.process.signals import Signals
from trainer.rundir.lock import held, holding
from trainer.rundir.logs import Row, read_rows
from trainer.rundir.paths import RunDir
from trainer.state import Lap
from trainer.supervisor.recorder import Recorder
from trainer.supervisor.supervisor import Outcome, Supervisor


class StoppedError(Exception):
    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


@dataclass(frozen=True)
class Trial:
    failure: str | None
    """Why it did not finish."""
    result: str | None
    """A hash of the result's file, whose bytes are a function of the weights and their step."""
    steps: int
    slowest_step_seconds: float
    events: list[Row]

    def first(self, event: str, since: float = 0.0, **fields: Any) -> Row | None:
        wanted = {"event": event, **fields}.items()
        return next((r for r in self.events if r["time"] >= since and wanted <= r.items()), None)


def run_trial(plan: Plan, scratch: Path, signals: Signals) -> Trial:
    """Raises `StoppedError` on a signal, with no wait for a save that nobody would read."""
    with tempfile.TemporaryDirectory(dir=scratch) as directory:
        run, stopwatch = RunDir(Path(directory)), _Stopwatch()
        plan = plan.under(plan.spec.model_copy(update={"run_dir": directory}))
        with holding(run), closing(Recorder(held(run), _Silence())) as recorder:
            recorder.observers = [stopwatch]
            outcome = _supervise(plan, recorder, signals)
        return Trial(
            failure=None if outcome.status == "finished" else outcome.reason or outcome.status,
            result=_digest(path) if (path := result_path(run)) else None,
            steps=recorder.step,
            slowest_step_seconds=stopwatch.slowest,
            events=list(read_rows(run.events)),
        )


def _supervise(plan: Plan, recorder: Recorder, signals: Signals) -> Outcome:
    with closing(Supervisor(plan, recorder, signals, LOOPBACK, time.monotonic())) as supervisor:
        supervisor.start()
        while True:
            outcome = supervisor.turn()
            if signals.received:
                raise StoppedError(signals.received)
            if outcome:
                return outcome


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class _Silence(Screen):
    def say(self, text: str) -> None:
        pass


class _Stopwatch(Observer):
    slowest = 0.0

    def on_lap(self, lap: Lap) -> None:
        self.slowest = max(self.slowest, lap.seconds / lap.steps)
