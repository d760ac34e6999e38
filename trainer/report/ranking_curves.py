"""A classifier's ROC, precision-recall and reliability curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.report import axes
from trainer.report.chart import Chart, legend
from trainer.report.markup import Html, figure, note, tag
from trainer.report.values import number, share, shortened

_CHART = Chart(axes.linear(0, 1), axes.linear(0, 1))
_DIAGONAL = _CHART.path([(0, 0), (1, 1)], "line.guide")
_MOST_CURVES = 6


def ranking_curves(found: Mapping[str, Any], names: Sequence[str]) -> Html:
    """Draw the three, of those that a diagnosis has. `names` are the classes'."""
    curves, figures = found.get("curves", [])[:_MOST_CURVES], []
    if curves:
        titles = "false positive rate", "true positive rate"
        figures.append(_figure("ROC", curves, names, ("roc", "auc", "AUC"), titles))
        keys = "precision_recall", "average_precision", "AP"
        figures.append(
            _figure("Precision and recall", curves, names, keys, ("recall", "precision"))
        )
    if bins := found.get("reliability"):
        is_of_likeliest = "confusion" in found and len(names) > 2
        figures.append(_reliability(bins, is_of_likeliest))
    return tag("div.grid", *figures) if figures else Html()


def _figure(
    title: str,
    curves: Sequence[Mapping[str, Any]],
    names: Sequence[str],
    keys: tuple[str, str, str],
    titles: tuple[str, str],
) -> Html:
    """`keys` are those of a curve's points and of its area, and the area's short name."""
    (points, area, short), lines, entries = keys, [], []
    for at, curve in enumerate(curves):
        name = "all classes" if curve["class"] is None else shortened(names[curve["class"]], 20)
        lines.append(_CHART.path(curve[points], f"line.c{at}", points))
        entries.append((f"{name}: {short} {number(curve[area], 3)}", f"c{at}"))
    chance = _DIAGONAL if points == "roc" else ""
    drawn = _CHART.draw(
        chance, *lines, description=title, x_title=titles[0], y_title=titles[1], shape="tall"
    )
    return figure(title, drawn, legend(entries))


def _reliability(bins: Sequence[Sequence[float]], is_of_likeliest: bool) -> Html:
    dots = [
        _CHART.dot(
            (predicted, observed),
            "c0",
            round(2.5 + 6 * weight**0.5, 1),
            f"{share(weight)} of the predictions: {share(predicted)} said, {share(observed)} seen",
        )
        for predicted, observed, weight in bins
    ]
    drawn = _CHART.draw(
        _DIAGONAL,
        _CHART.path([(predicted, observed) for predicted, observed, _ in bins], "line.c0"),
        *dots,
        description="Reliability",
        x_title="probability of the likeliest class"
        if is_of_likeliest
        else "predicted probability",
        y_title="share that is right" if is_of_likeliest else "observed share",
        shape="tall",
    )
    remark = "Calibrated probabilities lie on the diagonal. A larger dot has more predictions."
    return figure("Reliability", drawn, note(remark))
