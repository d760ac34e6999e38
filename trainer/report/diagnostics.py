"""What the result goes by, and where it errs on held-out data."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

from trainer.report import axes
from trainer.report.chart import Chart
from trainer.report.classes import class_scores, confusion, named
from trainer.report.forecasts import forecasts
from trainer.report.importance import importance
from trainer.report.markup import Html, figure, join, note, percent, section, tag
from trainer.report.overlays import overlays
from trainer.report.ranking_curves import ranking_curves
from trainer.report.run_files import RunFiles
from trainer.report.values import as_list, as_mapping, number, shortened
from trainer.report.worst import worst

_MOST_LABELS = 30


def diagnostics(files: RunFiles) -> Html:
    """Draw the importances, and the errors on the test set or else the validation set."""
    titles = {"test": "test set", "valid": "validation set"}
    if files.setting("data.fold") == "all":
        titles["valid"] = "validation set, out of fold"
    found = {title: _diagnosis(files, split) for split, title in titles.items()}
    for split, title in titles.items():
        if "forecasts" in found[title]:
            return forecasts(found[title], files.summary, split, title)
    columns = [importance(d["importance"], at) for at, d in found.items() if "importance" in d]
    errors = (_errors(files, diagnosis, title) for title, diagnosis in found.items())
    return join([*columns, next(filter(None, errors), "")])


def _errors(files: RunFiles, found: Mapping[str, Any], split: str) -> Html:
    unit = "Line" if files.setting("data.type") in ("table", "text", "text_pairs") else "Index"
    if "labels" not in found:
        return section(f"Errors on the {split}", *_figures(found, files.label, unit))
    labels = {label["column"]: label for label in as_list(files.label.get("labels"))}
    return join(
        section(
            f"Errors in “{shortened(name, 60)}” on the {split}",
            *_figures(own, labels.get(name, {}), unit),
        )
        for name, own in islice(found["labels"].items(), _MOST_LABELS)
    )


def _figures(found: Mapping[str, Any], label: Mapping[str, Any], unit: str) -> list[Html]:
    classes = list(map(str, as_list(label.get("entities") or label.get("classes"))))
    if "masks" in found:
        return overlays(found, classes)
    if cells := found.get("confusion"):
        counts = {(int(true), int(predicted)): int(n) for true, predicted, n in cells}
        first, count = confusion(counts, classes), max(map(max, counts)) + 1
    elif hits := found.get("hits"):
        first, count = class_scores(hits, classes), len(hits)
    elif residuals := found.get("residuals"):
        name = shortened(str(label.get("column") or "value"), 30)
        return [
            tag("div.grid", *_residuals(residuals, name)),
            worst(found.get("worst", ()), (), unit),
        ]
    else:
        return []
    names = named(classes, count)
    return [first, ranking_curves(found, names), worst(found.get("worst", ()), names, unit)]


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
