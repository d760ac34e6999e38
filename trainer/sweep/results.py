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
from trainer.schema.run import PAUSED_BY
from trainer.sweep.point import Point
from trainer.wording import format_metrics

Status = Literal["finished", "paused", "stopped", "failed", "pending"]


@dataclass(frozen=True)
class Result:
    """The status and the scores of one point."""

    status: Status
    reason: str = ""
    steps: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    """The finite scalars of a finished run."""
    exact: bool | None = None
    at_pause: Mapping[str, float] = field(default_factory=dict)
    """The finite scalars of a paused run, which do not compare with those of a finished one."""

    def so_far(self, objective: Objective) -> float:
        """Like `objective`, but of a paused run too."""
        return self.at_pause.get(objective.metric, self.objective(objective))

    def objective(self, objective: Objective) -> float:
        """The point's value of the objective, or the worst possible if it has none."""
        worst = -math.inf if objective.higher_is_better else math.inf
        return self.metrics.get(objective.metric, worst)


def read_result(run: RunDir) -> Result | None:
    """Read a point's `summary.json`. None if it has none."""
    if not (summary := read_json(run.summary)):
        return None
    status, reason, steps, exact = (summary[key] for key in ("status", "reason", "steps", "exact"))
    metrics = summary["metrics"].items()
    scalars = {n: v for n, v in metrics if "/" in n and isinstance(v, int | float)}
    if status == "stopped" and reason == PAUSED_BY:
        reason = f"After step {steps:,} it had {format_metrics(scalars)}"
        return Result("paused", reason, steps, {}, exact, scalars)
    return Result(status, reason or "", steps, scalars if status == "finished" else {}, exact)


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
