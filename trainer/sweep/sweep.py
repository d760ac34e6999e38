"""A sweep whose points have composed: check them against their data, run them, rank them."""

import contextlib
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from trainer.checkpoint import mirror
from trainer.config.library import Library
from trainer.config.paths import as_typed
from trainer.config.saved import read_saved
from trainer.console.screen import Screen
from trainer.engine.objective import Objective
from trainer.errors import EXIT_DONE, EXIT_SIGNAL_BASE, EXIT_STOPPED, InputError, RunError, refuse
from trainer.launch.directory import new_directory
from trainer.modes.fit import closing_lines
from trainer.modes.report import leave_report
from trainer.process.signals import Signals
from trainer.rundir.files import read_json, write_json
from trainer.rundir.lock import locked
from trainer.rundir.paths import SWEEP_MARKER, SWEEP_RESULTS, RunDir
from trainer.runtime.gpus import visible_gpus
from trainer.schema.data.base import ALL_FOLDS
from trainer.schema.sweep import HalvingSpec, OptunaSpec
from trainer.sweep.checking import SINGLE_MODEL, CheckedPoint, PointChecker
from trainer.sweep.comparable import Criterion, criterion_for
from trainer.sweep.composing import ComposedPoint, compose_point, for_each
from trainer.sweep.halving import Halving, pauses_of_sweep
from trainer.sweep.point import Point
from trainer.sweep.pool import Capacity
from trainer.sweep.ranking import aligned, table_lines, tally, winner
from trainer.sweep.results import mean_objective
from trainer.sweep.runner import Runner
from trainer.sweep.search import Search, Trial
from trainer.sweep.settings import OWN_LAUNCHER, HydraSettings
from trainer.sweep.space import Space
from trainer.sweep.submission import launcher_config
from trainer.wording import counted


class _SearchStoppedError(Exception):
    """Ends a search at a stopped trial, from which the sampler must not learn."""


class Sweep:
    """Lists or trains the composed points."""

    def __init__(
        self,
        library: Library,
        directory: Path | None,
        space: Space,
        settings: HydraSettings,
        composed: Mapping[Point, ComposedPoint],
    ) -> None:
        """`composed` holds the points of a grid, or the corners of a search."""
        self._library = library
        self._directory = directory
        self._settings = settings
        self._composed = composed
        self._screen = Screen()
        self._may_bag = True
        sweeper = settings.sweeper
        self._search = Search(sweeper, space) if isinstance(sweeper, OptunaSpec) else None
        self._halving = sweeper if isinstance(sweeper, HalvingSpec) else None
        self._pauses: list[float] = []
        self._total = self._search.points if self._search else len(composed)
        self._capacity = Capacity.here(len(visible_gpus()), settings.jobs)
        self._checker = PointChecker(
            self._capacity if settings.on_this_host else None,
            self._search.side_by_side if self._search else self._total,
        )

    def check(self) -> int:
        points, _ = self._check_points()
        keys = list(next(iter(points)).shown)
        rows = [[*keys, "cores", "GPUs", "state", "directory"]]
        for point, checked in points.items():
            state = "finished" if checked.finished else "begun" if checked.begun else "new"
            rows.append(
                [*point.shown.values(), str(checked.cores), str(checked.gpus), state, point.name]
            )
        if self._search:
            rows = [row[:-2] for row in rows]
        what = "The bounds of the search are" if self._search else "Every point is"
        self._screen.say("\n".join([*aligned(rows), f"{what} sound. Nothing was trained."]))
        return EXIT_DONE

    def fit(self, name: str) -> int:
        with contextlib.ExitStack() as held:
            # A new sweep gets no directory until it has passed every check.
            existing = self._directory if self._directory and self._directory.exists() else None
            if existing:
                held.enter_context(locked(RunDir(existing)))
                _refuse_foreign_results(existing)
            points, criterion = self._check_points()
            objective = criterion.objective
            requests = [each.request for each in self._composed.values()]
            mirror.claim_for_sweep(each.spec.checkpoint for each in requests if not each.saved)
            directory = self._directory or new_directory(name)
            if not existing:
                held.enter_context(locked(RunDir(directory)))
            _record(criterion, directory / SWEEP_MARKER)
            self._screen.say(f"Its directory is {as_typed(directory)}.")
            signals = held.enter_context(Signals())
            runner = Runner(
                self._library,
                directory,
                objective,
                self._settings,
                self._capacity,
                signals,
                self._total,
            )
            if self._search and objective:
                evaluate = partial(self._evaluate, runner, directory, objective)
                with contextlib.suppress(_SearchStoppedError):
                    self._search.run(directory, evaluate)
            elif self._halving and objective:
                unchanged = [p for p, each in self._composed.items() if each.request.is_unchanged]
                halving = Halving(self._halving.factor, self._pauses, runner, directory, objective)
                halving.run(points, unchanged)
            else:
                runner.run(points)
            return self._close(runner, criterion, directory, signals.received)

    def _check_points(self) -> tuple[dict[Point, CheckedPoint], Criterion]:
        composed = self._composed
        if self._settings.launcher != OWN_LAUNCHER:
            launcher_config(self._settings, self._library.home)  # for its check of the keys
        points = for_each(list(composed), lambda point: self._checker.check(composed[point]))
        self._may_bag = self._all_are_bags(points.values())
        points = {
            point: self._alike(point, composed[point], each) for point, each in points.items()
        }
        criterion = criterion_for({point: checked.validation for point, checked in points.items()})
        for notice in dict.fromkeys(n for each in composed.values() for n in each.request.notices):
            self._screen.say(f"note: {notice}")
        headline = f"A sweep of {counted(self._total, 'point')}"
        if search := self._search:
            search.prepare(criterion)
            headline += f": {search.trials:,} trials from Optuna's {search.sampler} sampler"
        if self._halving:
            criterion.needed_by("hydra/sweeper=halving")
            self._pauses = shares = pauses_of_sweep(self._halving, points, self._directory)
            headline += "".join(f", then halved at {share:.1%}" for share in shares[:1])
            headline += "".join(f" and {share:.1%}" for share in shares[1:])
        if criterion.objective is None:
            self._screen.say(f"note: the sweep will not be ranked, as {criterion.why}.")
        elif criterion.why:
            self._screen.say(
                f"note: the sweep is ranked by {criterion.objective.metric}, as {criterion.why}. "
                "Set objective.metric to choose."
            )
        self._screen.say(f"{headline}.")
        return points, criterion

    def _all_are_bags(self, points: Iterable[CheckedPoint]) -> bool:
        """Whether all points have `data.fold=all`, and so have the earlier trials of a search."""
        specs = [point.spec for point in points]
        if self._search and self._directory:
            configs = sorted(self._directory.glob("*/config.yaml"))[:1]
            specs += [read_saved(RunDir(config.parent)).spec for config in configs]
        return all(spec.data.fold == ALL_FOLDS for spec in specs)

    def _alike(self, point: Point, composed: ComposedPoint, checked: CheckedPoint) -> CheckedPoint:
        """Turn off a default of `data.fold=all` that not all points share, so that they compare."""
        if self._may_bag or checked.spec.data.fold == composed.request.spec.data.fold:
            return checked
        single = replace(point, words=(*point.words, SINGLE_MODEL))
        return self._checker.check(compose_point(single, self._library, self._directory))

    def _evaluate(
        self, runner: Runner, directory: Path, objective: Objective, trials: list[Trial]
    ) -> list[float]:
        drawn = dict.fromkeys(point for trial in trials for point in trial)
        valid = {}
        for point in [point for point in drawn if point not in runner.results]:
            try:
                composed = compose_point(point, self._library, directory)
                valid[point] = self._alike(point, composed, self._checker.check(composed))
            except InputError as error:
                runner.fail(point, str(error))
        runner.run(valid)
        if any(runner.results[point].status in ("stopped", "pending") for point in drawn):
            raise _SearchStoppedError
        return [mean_objective(map(runner.results.__getitem__, t), objective) for t in trials]

    def _close(
        self, runner: Runner, criterion: Criterion, directory: Path, signal: int | None
    ) -> int:
        results = list(runner.results.values())
        statuses = {result.status for result in results}
        lines = ["", *table_lines(runner.results, criterion), ""]
        lines.append(f"results    {as_typed(directory / SWEEP_RESULTS)}")
        run = RunDir(directory)
        leave_report(run, self._screen.say)
        if run.report.is_file():
            lines.append(f"report     {as_typed(run.report)}")
        if best := winner(runner.results, criterion.objective):
            lines += _predict_lines(RunDir(directory / best.name))
        if unfinished := bool(statuses - {"finished", "paused"}):
            where = shlex.quote(f"run_dir={as_typed(directory)}")
            lines.append(f"resume     the same command, with {where}")
        self._screen.say("\n".join(lines))
        if signal and statuses & {"stopped", "pending"}:
            return EXIT_SIGNAL_BASE + signal
        if "failed" in statuses:
            raise RunError(f"Not every point finished: {tally(results)}.")
        return EXIT_STOPPED if unfinished else EXIT_DONE


def _record(criterion: Criterion, marker: Path) -> None:
    """Store the criterion for the report, which ranks the points from their files alone."""
    if objective := criterion.objective:
        direction = "maximize" if objective.higher_is_better else "minimize"
        write_json(marker, {"metric": objective.metric, "direction": direction})
    else:
        write_json(marker, {"unranked": criterion.why})


def _predict_lines(run: RunDir) -> list[str]:
    """The `predict` command that the run itself would print."""
    summary = read_json(run.summary)
    lines = closing_lines(summary, read_saved(run).spec, run) if summary else []
    return [line for line in lines if line.startswith("predict ")]


def _refuse_foreign_results(directory: Path) -> None:
    for path in (directory / SWEEP_RESULTS, RunDir(directory).report):
        if path.exists() and not (directory / SWEEP_MARKER).exists():
            reason = f"It has a {path.name} that no sweep wrote, and this one would overwrite it."
            raise refuse("run_dir", f"{reason} Move the file, or choose another directory.")
