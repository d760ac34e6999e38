"""What each swept key does to the objective."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from trainer.report import axes
from trainer.report.chart import Chart
from trainer.report.markup import Html, figure, note, section, tag
from trainer.report.points import ReportedPoint, parse_number
from trainer.report.run_files import Goal, suits_log_axis
from trainer.report.values import number, shortened

_MOST_KEYS = 12
_MOST_LEVELS = 8
_MOST_DOTS = 1000
_LABEL_ROOM = 42
"""Characters that fit along a narrow chart's axis."""


def effects(points: Sequence[ReportedPoint], goal: Goal) -> Html:
    scores = [point.metrics[goal.metric] for point in points if goal.metric in point.metrics]
    keys = [key for key in points[0].values if len({point.values[key] for point in points}) > 1]
    if not scores or not keys:
        return Html()
    y = axes.fitted(scores, may_be_log=suits_log_axis(goal.metric))
    remark = (
        "A dot is a run, and the line joins the median at each value, over all other keys. "
        "Rings at the worse edge are runs that failed."
    )
    figures = (_effect(key, points, goal, y) for key in keys[:_MOST_KEYS])
    return section("Effect of each parameter", tag("div.grid", *figures), note(remark))


def _effect(key: str, points: Sequence[ReportedPoint], goal: Goal, y: axes.ChartAxis) -> Html:
    labels = {point.values[key]: point.shown(key) for point in points}
    amounts = {text: n for text, label in labels.items() if (n := parse_number(label)) is not None}
    ordered = len(amounts) == len(labels)
    continuous = ordered and len(labels) > _MOST_LEVELS
    if continuous:
        places, x = amounts, axes.fitted(list(amounts.values()))
    else:
        levels = sorted(labels, key=amounts.__getitem__) if ordered else list(labels)
        places = {text: at for at, text in enumerate(levels)}
        room = _LABEL_ROOM // min(len(levels), _MOST_LEVELS)
        x = axes.categorical([shortened(labels[text], room) for text in levels], _MOST_LEVELS)
    chart = Chart(x, y)

    by_place: dict[float, list[float]] = defaultdict(list)
    dots, worst = [], "100%" if goal.higher_is_better else -4
    for at, point in enumerate(points):
        place, score = places[point.values[key]], point.metrics.get(goal.metric)
        if score is not None:
            by_place[place].append(score)
        if at % (1 + len(points) // _MOST_DOTS):
            continue
        # The golden ratio spreads dots that would cover each other evenly.
        place += 0 if continuous else (at * 0.618 % 1 - 0.5) * 0.3
        hint = ", ".join(f"{name}={point.shown(name, 24)}" for name in point.values)[:120]
        if score is not None:
            dots.append(chart.dot((place, score), "repeat.c0", 3.5, f"{hint}: {number(score)}"))
        elif point.status == "failed":
            title = tag("title", f"{hint}: failed")
            dots.append(tag("circle.lost", title, cx=chart.across(place), cy=worst, r=3.5))
    medians = [(place, statistics.median(by_place[place])) for place in sorted(by_place)]
    repeated = any(len(scores) > 1 for scores in by_place.values())
    trend = [chart.path(medians, "line.c1"), chart.dots(medians, "c1", 3)] if repeated else []
    drawn = chart.draw(
        *dots,
        *trend,
        description=f"{goal.metric} by {key}",
        x_title=shortened(key, 40),
        y_title=shortened(goal.metric, 40),
    )
    return figure(shortened(key, 60), drawn)
