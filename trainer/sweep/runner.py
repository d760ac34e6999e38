"""Running the checked points of a sweep, and recording their results."""

import signal
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from trainer.builder.preprocessing_file import load_preprocessing
from trainer.checkpoint.inputs import KeyFile
from trainer.config.library import Library
from trainer.config.paths import as_typed
from trainer.console.screen import Screen
from trainer.engine.objective import Objective
from trainer.errors import InputError, RunError
from trainer.process.signals import STOP_SIGNALS, Signals
from trainer.rundir.files import write_text
from trainer.rundir.paths import SWEEP_RESULTS, RunDir
from trainer.schema.data.mix import training_paths
from trainer.sweep.checking import CheckedPoint
from trainer.sweep.point import Point
from trainer.sweep.point_command import LOG, PointCommand
from trainer.sweep.pool import Capacity, Job, Pool
from trainer.sweep.results import Result, read_result, results_csv
from trainer.sweep.settings import OWN_LAUNCHER, HydraSettings
from trainer.sweep.submission import KeepAliveFile, Submitter
from trainer.wording import format_metrics


class Runner:
    """Starts points in forks or through a launcher, and keeps `results.csv` current."""

    def __init__(
        self,
        library: Library,
        directory: Path,
        objective: Objective | None,
        settings: HydraSettings,
        capacity: Capacity,
        signals: Signals,
        total: int,
    ) -> None:
        self.results: dict[Point, Result] = {}
        self._library = library
        self._directory = directory
        self._objective = objective
        self._signals = signals
        self._total = total
        self._pool = Pool(capacity, signals)
        self._screen = Screen()
        self._on_result: Callable[[Point, Result], None] | None = None
        self._submitter = None
        if settings.launcher != OWN_LAUNCHER:
            keep_alive = KeepAliveFile(directory / ".lifeline")
            self._submitter = Submitter(settings, directory, objective, keep_alive)

    def run(
        self,
        points: Mapping[Point, CheckedPoint],
        on_result: Callable[[Point, Result], None] | None = None,
    ) -> None:
        """Skip the points that are finished, and see the others to their end or their pause."""
        self._on_result = on_result
        self.results |= dict.fromkeys(points, Result("pending"))
        for point, checked in points.items():
            if checked.finished and (result := read_result(self._run_dir(point))):
                self._note(point, result, "finished earlier")
        left = {p: checked for p, checked in points.items() if self.results[p].status == "pending"}
        self._write()
        if self._submitter is None:
            self._pool.run(self._job({point: checked}) for point, checked in left.items())
        elif left:
            self._submit(self._submitter, left)

    def fail(self, point: Point, reason: str) -> None:
        """Record a drawn point as failed, because the checks refused it."""
        self._note(point, Result("failed", reason), "was refused")
        self._write()

    def _submit(self, submitter: Submitter, points: Mapping[Point, CheckedPoint]) -> None:
        # submitit's local executor has no queue, and would start every point at once.
        here, keep_alive = submitter.settings.on_this_host, submitter.keep_alive
        batches = [{point: checked} for point, checked in points.items()] if here else [points]
        keep_alive.create()
        try:
            self._pool.run(
                map(self._job, batches),
                lambda: keep_alive.remove() if self._signals.received else None,
            )
        finally:
            keep_alive.remove()

    def _job(self, points: Mapping[Point, CheckedPoint]) -> Job:
        commands = [
            PointCommand(n.words, self._library, self._run_dir(p).path) for p, n in points.items()
        ]
        checked = next(iter(points.values()))

        def on_start() -> None:
            for command, point in zip(commands, points, strict=True):
                # From here on, a summary is this launch's.
                command.run.summary.unlink(missing_ok=True)
                self._screen.say(
                    f"{'Resuming' if points[point].begun else 'Starting'} {point.name}"
                )

        def on_exit(status: int) -> None:
            for point in points:
                result = read_result(self._run_dir(point)) or self._without_summary(status)
                is_scored = result.status in ("finished", "paused")
                if is_scored and (why := self._other_data(point, points[point])):
                    result = Result("failed", why)
                self._note(point, result, result.status)
            self._write()

        work = partial(self._submitter.submit, commands) if self._submitter else commands[0].train
        return Job(work, checked.cores, checked.gpus, on_start, on_exit)

    def _other_data(self, point: Point, checked: CheckedPoint) -> str | None:
        """Why the point's scores cannot be taken for those of the data that the sweep checked."""
        try:
            used = load_preprocessing(
                self._run_dir(point), KeyFile(checked.spec.checkpoint.key_file)
            )
        except (InputError, RunError) as error:
            return str(error)
        if not training_paths(checked.spec.data) or used.fingerprint == checked.fingerprint:
            return None
        return "Its data changed after the sweep began, so its scores do not compare."

    def _without_summary(self, status: int) -> Result:
        if number := self._signals.received or (-status if -status in STOP_SIGNALS else None):
            return Result("stopped", signal.Signals(number).name)
        if status < 0:
            return Result("failed", f"Its process was ended by signal {-status}.")
        return Result("failed", "It ended without a summary.")

    def _note(self, point: Point, result: Result, verdict: str) -> None:
        self.results[point] = result
        if self._on_result:
            self._on_result(point, result)
        done = sum(result.status != "pending" for result in self.results.values())
        detail = format_metrics(result.metrics) or result.reason.partition("\n")[0]
        if result.status == "failed" and (log := self._run_dir(point).path / LOG).exists():
            detail += f" See {as_typed(log)}"
        self._screen.say(f"[{done}/{self._total}] {point.name} {verdict}: {detail}")

    def _run_dir(self, point: Point) -> RunDir:
        return RunDir(self._directory / point.name)

    def _write(self) -> None:
        path = self._directory / SWEEP_RESULTS
        try:
            write_text(path, results_csv(self.results, self._objective))
        except OSError as error:
            raise RunError(f"{path} cannot be written: {error.strerror}.") from None
