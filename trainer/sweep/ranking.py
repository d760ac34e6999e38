"""A sweep's settings, from best to worst."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from rich.cells import cell_len

from trainer.config.values import as_number
from trainer.engine.objective import Objective
from trainer.schema.run import REPEATS
from trainer.sweep.comparable import Criterion
from trainer.sweep.point import Point, Values
from trainer.sweep.results import Result, mean_objective, metric_names

_MOST_ROWS = 30
_MOST_METRICS = 4
_SPLITS = ("data.fold", "data.split_seed")

Repeats = dict[Point, Result]


def ranked(results: Mapping[Point, Result], objective: Objective | None) -> list[Repeats]:
    """The repeats of each setting, best first. A setting with a repeat missing comes last."""
    settings: dict[Values, Repeats] = defaultdict(dict)
    for point, result in results.items():
        settings[point.setting][point] = result
    if objective is None:
        return list(settings.values())
    sign = -1 if objective.higher_is_better else 1

    def order(repeats: Repeats) -> tuple[float, int]:
        # Of those that were paused, the ones that came further are the better.
        paused = (result.steps or 0 for result in repeats.values() if result.status == "paused")
        return sign * mean_objective(repeats.values(), objective), -max(paused, default=0)

    return sorted(settings.values(), key=order)


def table_lines(results: Mapping[Point, Result], criterion: Criterion) -> list[str]:
    """The table of settings that a sweep prints at its end."""
    objective = criterion.objective
    settings, keys = ranked(results, objective), list(next(iter(results)).shown)
    varied = [key for key in keys if key not in REPEATS]
    names = metric_names(results.values(), objective)[:_MOST_METRICS]
    rows = [["rank", *varied, *names, "runs"]]
    for rank, repeats in enumerate(settings[:_MOST_ROWS], start=1):
        shown = next(iter(repeats)).shown
        rows.append(
            [
                str(rank) if objective and _is_whole(repeats, objective) else "-",
                *(shown[key] for key in varied),
                *(_spread(repeats, name) for name in names),
                tally(list(repeats.values())),
            ]
        )
    lines = [_heading(criterion, [key for key in keys if key in REPEATS]), *aligned(rows)]
    if len(settings) > _MOST_ROWS:
        lines.append(f"... and {len(settings) - _MOST_ROWS:,} more")
    return lines


def winner(results: Mapping[Point, Result], objective: Objective | None) -> Point | None:
    """The point to predict with: of the best setting, the best seed on the last split.

    The split with the best score is only the easiest. In time, the last fold has the most data.
    """
    if objective is None or not _is_whole(best := ranked(results, objective)[0], objective):
        return None
    choose = max if objective.higher_is_better else min
    last = max(map(_split, best))
    seeds = [point for point in best if _split(point) == last]
    return choose(seeds, key=lambda point: best[point].objective(objective))


def tally(results: Sequence[Result]) -> str:
    """Count results by status: `3 finished, 1 failed`."""
    counts = Counter(result.status for result in results)
    return ", ".join(f"{count:,} {status}" for status, count in counts.items())


def aligned(rows: list[list[str]]) -> list[str]:
    """Pad rows of cells to columns."""
    rows = [[" ".join(cell.splitlines()) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        for row in rows
    )
    return ["  ".join(row).rstrip() for row in padded]


def _is_whole(repeats: Repeats, objective: Objective) -> bool:
    return math.isfinite(mean_objective(repeats.values(), objective))


def _split(point: Point) -> list[tuple[float, str]]:
    return [(as_number(text := point.shown.get(key, "")) or 0, text) for key in _SPLITS]


def _heading(criterion: Criterion, averaged: list[str]) -> str:
    heading = f"Not ranked, as {criterion.why}"
    if objective := criterion.objective:
        best = "highest" if objective.higher_is_better else "lowest"
        heading = f"Ranked by {objective.metric}, {best} first"
    if averaged:
        heading += f"; mean and standard deviation over {', '.join(averaged)}"
    return f"{heading}."


def _spread(repeats: Repeats, name: str) -> str:
    values = [result.metrics[name] for result in repeats.values() if name in result.metrics]
    if len(values) < 2:
        return f"{values[0]:.5g}" if values else "-"
    return f"{statistics.fmean(values):.5g} ± {statistics.stdev(values):.2g}"
