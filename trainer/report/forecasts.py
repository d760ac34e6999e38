"""Some held-out forecasts, each after its history and beside what came true."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from trainer.report import axes
from trainer.report.baseline import naive_scores
from trainer.report.chart import Chart, legend
from trainer.report.markup import Html, figure, join, note, section, table, tag
from trainer.report.series import Point
from trainer.report.values import as_mapping, as_number, number, shortened

_MOST_DOTTED = 24
_TICKS = (0.14, 0.5, 0.86)


def forecasts(found: Mapping[str, Any], summary: Mapping[str, Any], split: str, title: str) -> Html:
    """Tabulate a split's scores beside the naive ones, and draw the `found` forecasts."""
    shown = found["forecasts"]
    keys = [("history", "rest"), ("true", "c1"), ("forecast", "c0")]
    if levels := next((each["levels"] for each in shown if "levels" in each), None):
        keys.append((f"quantiles {number(levels[0])} to {number(levels[1])}", "c0.interval"))
    count = f"The last forecast of {len(shown):,} of {found['series']:,} series."
    charts = tag("div.pair", *map(_forecast, shown))
    drawn = [tag("div.keys", legend(keys)), charts, note(count)] if shown else []
    return section(f"Forecasts on the {title}", _scores(summary, split), *drawn)


def _scores(summary: Mapping[str, Any], split: str) -> Html:
    metrics = as_mapping(summary.get("metrics"))
    names = [name for name in metrics if name.startswith(f"{split}/")]
    rows = {"the model": metrics, **naive_scores(summary)}
    columns = [("Forecast", "text"), *((name.partition("/")[2], "number") for name in names)]
    return table(
        columns, ([who, *(number(own.get(n)) for n in names)] for who, own in rows.items())
    )


def _forecast(found: Mapping[str, Any]) -> Html:
    history, times = found["history"], found["times"]
    now = len(history) - 1
    lines = [found[name] for name in ("true", "prediction", "low", "high") if name in found]
    values = [value for line in (history, *lines) for value in line if as_number(value) is not None]
    places = [round(share * (len(times) - 1)) for share in _TICKS]
    ticks = [(at, _short(times[at])) for at in dict.fromkeys(places)]
    across = replace(axes.linear(0, len(times) - 0.5), ticks=ticks)
    chart = Chart(across, axes.fitted(values, may_be_log=False))
    parts = [chart.upright(now + 0.5, "guide")]
    if "low" in found:
        low, high = (_edge(found[side], now + 1) for side in ("low", "high"))
        parts.append(chart.path([*low, *reversed(high)], "interval.c0"))
    parts += _line(chart, history, 0, "rest")
    parts += _line(chart, found["true"], now + 1, "c1")
    parts += _line(chart, found["prediction"], now + 1, "c0")
    name = shortened(str(found["name"]), 60)
    drawn = chart.draw(
        join(parts), description=f"The forecast of {name}", x_title=shortened(found["time"], 40)
    )
    return figure(name, drawn)


def _short(time: Any) -> str:
    """A time without the seconds and the offset that would crowd an axis."""
    return shortened(re.sub(r"( \d\d:\d\d):00(?:[-+].*)?$", r"\1", str(time)), 26)


def _edge(values: Sequence[float], start: int) -> list[Point]:
    """One side of an interval. It reaches past its ends, or a lone step would have no width."""
    end = start + len(values) - 1
    return [(start - 0.4, values[0]), *enumerate(values, start), (end + 0.4, values[-1])]


def _line(chart: Chart, values: Sequence[Any], start: int, colour: str) -> Iterator[Html]:
    """Draw values, with a break at each missing one."""
    for is_known, run in groupby(enumerate(values, start), lambda point: point[1] is not None):
        points: list[Point] = list(run)
        if is_known:
            yield chart.path(points, f"line.{colour}")
        if is_known and (len(points) == 1 or len(values) <= _MOST_DOTTED):
            yield chart.dots(points, colour, 2.2)
