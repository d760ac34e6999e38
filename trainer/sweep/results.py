"""The results of a sweep's points, and `results.csv`."""

import csv
import io
import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from trainer.engine.objective import Objective
from trainer.inference.prediction_table import not_a_formula
from trainer.rundir.files import read_json
from trainer.rundir.paths import RunDir
from trainer.sweep.point import Point

Status = Literal["finished", "stopped", "failed", "pending"]


@dataclass(frozen=True)
class Result:
    """The status and the scores of one point."""

    status: Status
    reason: str = ""
    steps: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The finite scalars of a finished run."""
    exact: bool | None = None

    def objective(self, objective: Objective) -> float:
        """The point's value of the objective, or the worst possible if it has none."""
        worst = -math.inf if objective.higher_is_better else math.inf
        return self.metrics.get(objective.metric, worst)


def read_result(run: RunDir) -> Result | None:
    """Read a point's `summary.json`. None if it has none."""
    if not (summary := read_json(run.summary)):
        return None
    metrics = summary["metrics"] if summary["status"] == "finished" else {}
    scalars = {n: v for n, v in metrics.items() if "/" in n and isinstance(v, int | float)}
    reason = summary["reason"] or ""
    return Result(summary["status"], reason, summary["steps"], scalars, summary["exact"])


def mean_objective(results: Iterable[Result], objective: Objective) -> float:
    """Average the repeats of a setting. If one has no value, the mean is the worst possible."""
    return statistics.fmean(result.objective(objective) for result in results)


def metric_names(results: Collection[Result], objective: Objective | None) -> list[str]:
    """The objective, the other validation metrics, and then the rest."""
    names = sorted({name for result in results for name in result.metrics})
    names.sort(key=lambda name: not name.startswith("valid/"))
    return list(dict.fromkeys([objective.metric, *names] if objective else names))


def results_csv(results: Mapping[Point, Result], objective: Objective | None) -> str:
    """The text of `results.csv`, which depends neither on the clock nor on interruptions."""
    keys = list(next(iter(results)).shown)
    names = metric_names(results.values(), objective)
    # `steps` may be a swept key too.
    rows = [[*keys, "status", *names, "steps_trained", "exact", "directory", "reason"]]
    for point, result in results.items():
        numbers = [*(result.metrics.get(name) for name in names), result.steps, result.exact]
        cells = ["" if number is None else str(number).lower() for number in numbers]
        rows.append([*point.shown.values(), result.status, *cells, point.name, result.reason])
    text = io.StringIO()
    csv.writer(text).writerows([not_a_formula(cell) for cell in row] for row in rows)
    return text.getvalue()
