"""The page of a sweep."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from trainer.report import axes
from trainer.report.chart import Chart, Line, legend
from trainer.report.config import config_section, differences
from trainer.report.effects import effects
from trainer.report.markup import (
    Html,
    bar,
    explained,
    figure,
    join,
    long_table,
    note,
    section,
    table,
    tag,
)
from trainer.report.page import badge, banner, document, header, tiles
from trainer.report.points import ReportedPoint, Setting, goal_of, ranked, read_points
from trainer.report.run_files import Goal, RunFiles, suits_log_axis
from trainer.report.values import ABSENT, number, shortened
from trainer.rundir.files import read_json
from trainer.rundir.paths import SWEEP_MARKER
from trainer.schema.run import REPEATS
from trainer.wording import counted

_MOST_METRICS = 4
_OPEN_ROWS, _MOST_ROWS = 15, 500
_MOST_FAILURES = 50
_COLOURED, _MOST_CURVES = 6, 24
_BUCKETS = 150


def sweep_page(results: Path) -> str:
    source = results.parent.resolve().name
    points, metrics = read_points(results)
    if not points:
        missing = banner(
            "warn", f"There are no points to show: {results.name} is absent or damaged."
        )
        return document(f"Sweep of {source}", source, header(source, "unfinished", []), missing)
    criterion = read_json(results.with_name(SWEEP_MARKER))
    goal = goal_of(points, metrics, criterion)
    validated = any(name.startswith("valid/") for name in metrics)
    unranked = "its objective was not recorded" if validated else "there is no validation set"
    unranked = shortened(str(criterion.get("unranked", unranked)), 200)
    settings = ranked(points, goal)
    keys = [key for key in points[0].values if key not in REPEATS]
    runs = (RunFiles(point.run) for setting in settings for point in setting.points)
    best = next((files for files in runs if files.config), None)
    title = f"Sweep of {best.name if best else source}"
    return document(
        title,
        source,
        header(title, _status(points), [counted(len(points), "point"), _tally(points)]),
        _winner(settings[0], keys, goal),
        _ranking(settings, keys, metrics[:_MOST_METRICS], goal, unranked),
        _curves(settings, keys, goal),
        effects(points, goal) if goal else "",
        _failures(points),
        _config(best, points[0].values) if best else "",
    )


def _status(points: Sequence[ReportedPoint]) -> str:
    statuses = {point.status for point in points}
    if "running" in statuses:
        return "running"
    if statuses - {"finished", "failed", "paused"}:
        return "unfinished"
    return "finished" if "finished" in statuses else "failed"


def _tally(points: Iterable[ReportedPoint]) -> str:
    counts = Counter(point.status for point in points)
    return ", ".join(f"{count:,} {shortened(status, 20)}" for status, count in counts.items())


def _named(point: ReportedPoint, keys: Iterable[str]) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={point.shown(key, 24)}" for key in keys)


def _winner(best: Setting, keys: Sequence[str], goal: Goal | None) -> Html:
    if goal is None or (score := best.score(goal)) is None:
        return Html()
    values = [(key, best.points[0].shown(key, 12)) for key in keys[:8]]
    return tiles([(f"best {goal.metric}", number(score)), *values])


def _ranking(
    settings: Sequence[Setting],
    keys: Sequence[str],
    metrics: Sequence[str],
    goal: Goal | None,
    unranked: str,
) -> Html:
    scores = [setting.score(goal) for setting in settings]
    whole = [score for score in scores if score is not None]
    rows = []
    for at, (setting, score) in enumerate(zip(settings[:_MOST_ROWS], scores, strict=False)):
        statuses = Counter(point.status for point in setting.points)
        repeated = len(setting.points) > 1
        lead = 1.0
        if score is not None and whole[0] != whole[-1]:
            lead = 0.04 + 0.96 * (score - whole[-1]) / (whole[0] - whole[-1])
        rows.append(
            [
                ABSENT if score is None else str(at + 1),
                *(setting.points[0].shown(key) for key in keys),
                *(_spread(setting.values(name)) for name in metrics),
                join(badge(status, n if repeated else None) for status, n in statuses.items()),
                "" if score is None else bar(lead, _colour(at)),
            ]
        )
    columns = [("Rank", "number"), *((key, "code") for key in keys)]
    columns += [(name, "number.minor" if at else "number") for at, name in enumerate(metrics)]
    columns += [("Runs", "word"), ("Worst to best" if whole else "", "gauge")]
    content = long_table(columns, rows, _OPEN_ROWS)
    remark = f"Not ranked, as {unranked}"
    if goal:
        remark = f"By {goal.metric}, {'highest' if goal.higher_is_better else 'lowest'} first"
    if averaged := [key for key in settings[0].points[0].values if key in REPEATS]:
        remark += f"; mean and standard deviation over {', '.join(averaged)}"
    if len(settings) > len(rows):
        remark += f". results.csv has all {len(settings):,} settings"
    return section("Ranking", tag("div.ranking", content), note(f"{remark}."))


def _spread(values: Sequence[float]) -> Html:
    mean = number(statistics.fmean(values)) if values else ABSENT
    if len(values) < 2:
        return join([mean])
    return join([mean, tag("span.muted", f" ± {number(statistics.stdev(values), 2)}")])


def _colour(place: int) -> str:
    return f"c{place}" if place < _COLOURED else "rest"


def _curves(settings: Sequence[Setting], keys: Sequence[str], goal: Goal | None) -> Html:
    runs = [(at, point) for at, setting in enumerate(settings) for point in setting.points]
    runs = [(at, point) for at, point in runs if point.status != "pending"]
    names = dict.fromkeys([goal.metric if goal else "train/loss", "train/loss"])
    lines: dict[str, list[Line]] = {name: [] for name in names}
    entries, remark = {}, ""
    for at, point in runs[:_MOST_CURVES]:
        columns = RunFiles(point.run).series
        for name in names:
            if (series := columns.get(name)) and series.steps:
                shown = series.extremes(_BUCKETS)
                if len(series.steps) > _BUCKETS:
                    shown = series.medians(_BUCKETS // 2)
                    remark = "Dense curves are medians. Each point's own report has its spikes."
                lines[name].append(Line(_named(point, point.values), _colour(at), shown))
                entries[_named(point, keys) if at < _COLOURED else "others"] = _colour(at)
    figures = [_overlay(name, found) for name, found in lines.items() if found]
    if not figures:
        return Html()
    if len(runs) > _MOST_CURVES:
        remark = f"The best {_MOST_CURVES} of {len(runs):,} runs. {remark}"
    key = legend(entries.items()) if keys else ""
    return section("Curves", tag("div.pair", *figures), tag("div.keys", key), note(remark))


def _overlay(name: str, lines: Sequence[Line]) -> Html:
    x = axes.linear(0, max(line.points[-1][0] for line in lines), whole=True)
    values = [value for line in lines for _, value in line.points]
    chart = Chart(x, axes.fitted(values, may_be_log=suits_log_axis(name)))
    strokes = [
        chart.path(line.points, f"line.{line.colour}" + ".thin" * (line.colour == "rest"))
        if len(line.points) > 1
        else chart.dots(line.points, line.colour, 3)
        for line in reversed(lines)
    ]
    description = f"{name} of each run, by step"
    drawn = chart.draw(
        *strokes, description=description, x_title="step", shape="tall", readable=lines
    )
    return figure(name, drawn)


def _failures(points: Sequence[ReportedPoint]) -> Html:
    if not (failed := [point for point in points if point.status == "failed"]):
        return Html()
    rows = [
        [_named(point, point.values), explained(point.reason)] for point in failed[:_MOST_FAILURES]
    ]
    more = len(failed) - len(rows)
    remark = note(f"results.csv has {more:,} more." if more else "")
    return section("Failed points", table([("Point", "code"), ("Why", "text")], rows), remark)


def _config(best: RunFiles, swept: Iterable[str]) -> Html:
    own = [f"{key}." for key in swept]
    rows = [row for row in differences(best.config) if not f"{row[0]}.".startswith(tuple(own))]
    return config_section(rows, "The leading point's, without the swept keys and the defaults.")
