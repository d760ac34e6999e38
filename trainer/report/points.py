"""A sweep's points, as `results.csv` and their own directories tell of them."""

import contextlib
import csv
import io
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.report.run_files import Goal, RunFiles
from trainer.report.values import as_number, spelled
from trainer.rundir.paths import RunDir
from trainer.schema.run import REPEATS
from trainer.schema.secrets import masked

_FORMULA_GUARD = re.compile(r"^'(?=[=+\-@\t\r])")


@dataclass(frozen=True)
class ReportedPoint:
    """One row of `results.csv`."""

    values: Mapping[str, str]
    status: str
    metrics: Mapping[str, float]
    reason: str
    run: RunDir

    def shown(self, key: str, limit: int = 60) -> str:
        return spelled(masked(key, self.values[key]), limit)


@dataclass(frozen=True)
class Setting:
    """The points that differ only in their seed or fold."""

    points: Sequence[ReportedPoint]

    def values(self, metric: str) -> list[float]:
        return [point.metrics[metric] for point in self.points if metric in point.metrics]

    def score(self, goal: Goal | None) -> float | None:
        """Return the objective's mean. None unless every repeat has a value."""
        values = self.values(goal.metric) if goal else []
        return statistics.fmean(values) if len(values) == len(self.points) else None


def read_points(results: Path) -> tuple[list[ReportedPoint], list[str]]:
    """Read the points and their metrics' names. Both are empty if the file is unusable."""
    with contextlib.suppress(OSError, ValueError, csv.Error):
        header, *rows = csv.reader(io.StringIO(results.read_text("utf-8-sig")))
        keys = header[: header.index("status")]
        metrics = [name for name in header[len(keys) :] if "/" in name]
        cells = (
            dict(zip(header, (_FORMULA_GUARD.sub("", cell) for cell in row), strict=True))
            for row in rows
            if len(row) == len(header)
        )
        return [_point(row, keys, metrics, results.parent) for row in cells], metrics
    return [], []


def _point(
    row: Mapping[str, str], keys: list[str], metrics: list[str], directory: Path
) -> ReportedPoint:
    run, status = RunDir(directory / Path(row.get("directory", "")).name), row["status"]
    if status == "pending" and RunFiles(run).status == "running":
        status = "running"
    found = {name: value for name in metrics if (value := parse_number(row[name])) is not None}
    return ReportedPoint({key: row[key] for key in keys}, status, found, row.get("reason", ""), run)


def parse_number(text: str) -> float | None:
    try:
        return as_number(float(text))
    except ValueError:
        return None


def goal_of(
    points: Sequence[ReportedPoint], metrics: Sequence[str], criterion: Mapping[str, object]
) -> Goal | None:
    """Return what the sweep is ranked by, from the `criterion` that it recorded.

    A sweep of 0.1.0 has none: its objective is the first metric, which a config may turn round.
    """
    if criterion:
        goal = Goal.stated(criterion)
        return goal if goal and goal.metric in metrics else None
    if not metrics or not metrics[0].startswith("valid/"):
        return None
    begun = (RunFiles(point.run) for point in points if point.metrics)
    first = next((files for files in begun if files.config), None)
    objective_swept = any(key.startswith("objective") for key in points[0].values)
    if first and first.goal and first.goal.metric == metrics[0] and not objective_swept:
        return first.goal
    # A summary that names its objective is of a later release, whose metrics may be anyone's.
    return None if first and "objective" in first.summary else Goal.of_first_release(metrics[0])


def ranked(points: Sequence[ReportedPoint], goal: Goal | None) -> list[Setting]:
    """Group points into settings, and sort those best first, as the command prints them."""
    groups: dict[tuple[str, ...], list[ReportedPoint]] = defaultdict(list)
    for point in points:
        shared = tuple(text for key, text in point.values.items() if key not in REPEATS)
        groups[shared].append(point)
    sign = -1 if goal and goal.higher_is_better else 1

    def order(setting: Setting) -> tuple[bool, float]:
        score = setting.score(goal)
        return score is None, sign * (score or 0)

    return sorted(map(Setting, groups.values()), key=order)
