"""Where the result errs on held-out data."""

from collections.abc import Mapping
from typing import Any

from trainer.report import axes
from trainer.report.chart import Chart
from trainer.report.classes import class_scores, confusion
from trainer.report.markup import Html, figure, note, percent, section, tag
from trainer.report.run_files import RunFiles
from trainer.report.values import as_list, as_mapping, number, shortened

_SPLITS = {"test": "test set", "valid": "validation set"}


def diagnostics(files: RunFiles) -> Html:
    for split, name in _SPLITS.items():
        found, title = _diagnosis(files, split), f"Errors on the {name}"
        if cells := found.get("confusion"):
            counts = {(int(true), int(predicted)): int(n) for true, predicted, n in cells}
            return section(title, confusion(counts, files.classes))
        if hits := found.get("hits"):
            return section(title, class_scores(hits, files.classes))
        if residuals := found.get("residuals"):
            label = shortened(str(files.label.get("column") or "value"), 30)
            return section(title, tag("div.grid", *_residuals(residuals, label)))
    return Html()


def _diagnosis(files: RunFiles, split: str) -> dict[str, Any]:
    stored = files.json(files.run.diagnostics)
    # A run that is being trained further still has the file of its earlier result.
    if stored and stored["step"] == files.summary.get("result_step"):
        return as_mapping(stored["splits"].get(split))
    matrix = as_list(as_mapping(files.summary.get("metrics")).get(f"{split}/confusion_matrix"))
    return {
        "confusion": [[a, b, n] for a, row in enumerate(matrix) for b, n in enumerate(row) if n]
    }


def _residuals(found: Mapping[str, Any], label: str) -> list[Html]:
    examples = found["examples"]
    histogram = _histogram(found["counts"], found["reach"], examples)
    if "points" not in found:  # a run with a key stores no label
        return [histogram]
    points = [(float(true), float(predicted)) for true, predicted in found["points"]]
    both = axes.fitted([value for point in points for value in point])
    chart = Chart(both, both)
    ends = [10**end if both.log else end for end in (both.low, both.high)]
    agreement = chart.draw(
        chart.path([(end, end) for end in ends], "line.guide"),
        chart.dots(points, "cloud.c0", 2.2),
        description="Predicted against true values",
        x_title=f"true {label}",
        y_title="predicted",
        shape="tall",
    )
    errors = [(predicted, predicted - true) for true, predicted in points]
    reach = max(abs(error) for _, error in errors)
    chart = Chart(axes.fitted([x for x, _ in errors]), axes.fitted([-reach, reach]))
    spread = chart.draw(
        tag("line.guide", x1=0, x2="100%", y1=chart.down(0), y2=chart.down(0)),
        chart.dots(errors, "cloud.c0", 2.2),
        description="Residuals against predicted values",
        x_title=f"predicted {label}",
        y_title="predicted \N{MINUS SIGN} true",
        shape="tall",
    )
    sampled = f"{len(points):,} of {examples:,} examples, the worst among them."
    return [
        figure("Predicted against true", agreement, note(sampled * (len(points) < examples))),
        figure("Residuals", spread),
        histogram,
    ]


def _histogram(counts: list[int], reach: float, examples: int) -> Html:
    chart = Chart(axes.linear(-reach, reach), axes.linear(0, max(counts), 0.05, whole=True))
    bars = [
        tag(
            "rect.c0",
            tag("title", number(count)),
            x=percent((at + 0.06) / len(counts)),
            width=percent(0.88 / len(counts)),
            y=chart.down(count),
            height=percent(chart.y.place(count)),
        )
        for at, count in enumerate(counts)
        if count > 0
    ]
    drawn = chart.draw(
        *bars,
        description="Histogram of the residuals",
        x_title="predicted \N{MINUS SIGN} true",
        y_title="examples",
        shape="tall",
    )
    beyond = examples - sum(counts)
    remark = f"Not shown: {beyond:,} beyond ±{number(reach, 3)}." if beyond else ""
    return figure("Distribution of the residuals", drawn, note(remark))
