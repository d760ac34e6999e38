"""A run's curves, with its faults, recoveries and checkpoints marked."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from trainer.report import axes
from trainer.report.chart import Chart, Line, legend
from trainer.report.events import describe_event
from trainer.report.markup import Html, figure, join, note, section, tag
from trainer.report.run_files import RunFiles, suits_log_axis
from trainer.report.series import Series
from trainer.report.values import as_number, number, shortened
from trainer.wording import listing

_SPLIT_COLOURS = {"train": "c0", "valid": "c1", "test": "c2"}
_TITLES = {"lr": "learning rate", "loss_scale": "loss scale", "skipped_updates": "skipped updates"}
_MOST_CHARTS = 25
_BUCKETS_OF_FIRST, _BUCKETS = 1000, 400
_NOISY_BEYOND = 200
_DOTTED_UP_TO = 40
_MARK_SLOTS = 90

_ROUTINE = {"finished", "failed", "checkpoint_mirrored"}
_KINDS = {"fault": "fault", "recovered": "recovery", "checkpoint_saved": "checkpoint"}
_LAYERS = ("checkpoint", "other", "recovery", "fault")
_GLYPHS = {
    "fault": "M-5 -9h10L0 0z",
    "recovery": "M0 -9l4.5 4.5L0 0l-4.5 -4.5z",
    "other": "M-3 -7h6v6h-6z",
    "checkpoint": "M-4 0h8L0 -7z",
    "undefined": "M-4 -8l8 8m0 -8l-8 8",
}
_KEYS = {"other": "other event", "undefined": "not finite"}


@dataclass(frozen=True)
class _Mark:
    """An event, as it is marked on a curve."""

    kind: str
    step: float
    text: str
    steps_lost: float = 0


def curves(files: RunFiles) -> Html:
    """Draw a chart for each metric, with the loss and the objective first."""
    groups: dict[str, dict[str, Series]] = defaultdict(dict)
    for name, series in files.series.items():
        if name != "epoch":
            groups[_chart_key(name)][name] = series
    if not groups:
        return section("Curves", note("No step has been logged."))
    leading = _chart_key(files.objective_metric)
    titles = sorted(groups, key=lambda key: (key != "/loss", key != leading, key[:1] != "/", key))
    ends = [s.steps[-1] for s in files.series.values() if s.steps]
    marks = _marks(files)
    x = axes.linear(0, max(files.steps, 1, *ends, *(mark.step for mark in marks)), whole=True)
    marks = _thinned(marks, x)
    faults = [mark for mark in marks if mark.kind == "fault"]
    result_step = as_number(files.summary.get("result_step"))
    best = None if result_step == files.steps else result_step
    first = _figure(titles[0], groups[titles[0]], x, marks, best, leading=True)
    rest = [_figure(t, groups[t], x, faults, best, leading=False) for t in titles[1:_MOST_CHARTS]]
    left_out = [title.removeprefix("/") for title in titles[_MOST_CHARTS:]]
    remarks = [f"Also in metrics.jsonl: {listing(left_out)}."] if left_out else []
    if any(len(series.steps) > _NOISY_BEYOND for series in groups[titles[0]].values()):
        remarks.insert(0, "A faint line has every spike, and the strong one over it is its median.")
    return section("Curves", first, tag("div.grid", *rest), note(" ".join(remarks)))


def _chart_key(name: str) -> str:
    """Give the splits of a metric one key. It keeps its slash, so that `train/lr` is not `lr`."""
    split, _, metric = name.partition("/")
    return f"/{metric}" if metric and split in _SPLIT_COLOURS else name


def _marks(files: RunFiles) -> list[_Mark]:
    return [
        _Mark(
            _KINDS.get(event["event"], "other"),
            step,
            shortened(describe_event(event), 200),
            as_number(event.get("steps_lost")) or 0,
        )
        for event in files.events
        if event["event"] not in _ROUTINE
        and (step := as_number(event.get("step"))) is not None
        and step >= 0
    ]


def _thinned(marks: Iterable[_Mark], x: axes.ChartAxis) -> list[_Mark]:
    """Merge marks of one kind that would cover each other."""
    slots: dict[tuple[str, int], list[_Mark]] = defaultdict(list)
    for mark in marks:
        slots[mark.kind, int(_MARK_SLOTS * x.place(mark.step))].append(mark)
    return [
        replace(first, text=first.text + f" (and {len(rest):,} more nearby)" * bool(rest))
        for first, *rest in slots.values()
    ]


def _figure(
    title: str,
    columns: Mapping[str, Series],
    x: axes.ChartAxis,
    marks: Sequence[_Mark],
    best: float | None,
    leading: bool,
) -> Html:
    buckets = _BUCKETS_OF_FIRST if leading else _BUCKETS
    lines = [
        Line(name, _SPLIT_COLOURS.get(name.partition("/")[0], "c3"), series.extremes(buckets))
        for name, series in columns.items()
    ]
    values = [value for line in lines for _, value in line.points]
    y = axes.fitted([0, *values] if title == "lr" else values, all(map(suits_log_axis, columns)))
    chart = Chart(x, y)
    gaps = (
        _Mark("undefined", step, f"{name} is not finite at step {number(step)}.")
        for name, series in columns.items()
        for step in series.undefined
    )
    gap_marks = _thinned(gaps, x)
    shown = [*sorted(marks, key=lambda mark: _LAYERS.index(mark.kind)), *gap_marks]
    replays = [mark for mark in marks if mark.kind == "recovery" and mark.steps_lost > 0]
    content = [chart.band(mark.step, mark.step + mark.steps_lost, "replay") for mark in replays]
    content += [chart.upright(mark.step, "rule.fault") for mark in marks if mark.kind == "fault"]
    content += [chart.upright(best, "rule.result")] if best is not None else []
    content += [_stroke(chart, line, columns[line.name], title != "lr") for line in lines]
    content += [_glyph(chart, mark) for mark in (shown if leading else gap_marks)]
    keys = [(shortened(line.name, 60), line.colour) for line in lines] if len(lines) > 1 else []
    kinds = dict.fromkeys(mark.kind for mark in reversed(shown if leading else gap_marks))
    keys += [(_KEYS.get(kind, kind), kind) for kind in kinds]
    keys += [("steps replayed", "replay")] if replays else []
    keys += [("best weights", "result")] if leading and best is not None else []
    heading = title.removeprefix("/") if len(lines) > 1 else lines[0].name
    heading = shortened(_TITLES.get(title, heading), 80)
    drawn = chart.draw(
        *content,
        description=f"{heading} by step",
        x_title="step",
        shape="wide" if leading else "plain",
        readable=lines,
    )
    return figure(heading, legend(keys) if keys else "", drawn)


def _stroke(chart: Chart, line: Line, series: Series, may_be_noisy: bool) -> Html:
    if not line.points:
        return Html()
    if may_be_noisy and len(series.steps) > _NOISY_BEYOND:
        trend = series.medians(min(len(series.steps) // 12, 150))
        every = chart.path(line.points, f"line.faint.{line.colour}", line.name)
        return join([every, chart.path(trend, f"line.{line.colour}")])
    dots = chart.dots(line.points, line.colour, 2.5) if len(line.points) <= _DOTTED_UP_TO else ""
    return join([chart.path(line.points, f"line.{line.colour}", line.name), dots])


def _glyph(chart: Chart, mark: _Mark) -> Html:
    """Draw a mark: a checkpoint on the axis, a fault above the plot, and any other just below."""
    y = "100%" if mark.kind == "checkpoint" else 0 if mark.kind == "fault" else 12
    shape = tag("path", tag("title", mark.text), d=_GLYPHS[mark.kind])
    return tag(f"svg.mark.{mark.kind}", shape, x=chart.across(mark.step), y=y)
