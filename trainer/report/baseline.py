"""What a reader needs to judge the scores, from the fields of a summary."""

from collections.abc import Mapping
from typing import Any

from trainer.report.values import as_list, as_mapping, as_number, numbers_in
from trainer.wording import format_metrics, quoted


def baseline_scores(summary: Mapping[str, Any]) -> dict[str, float]:
    """Return the trivial predictor's scores, where they are defined."""
    return numbers_in(as_mapping(summary.get("baseline")).get("metrics"))


def naive_scores(summary: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the scores of each trivial predictor by its name, the baseline's first."""
    stated = as_mapping(summary.get("baseline"))
    found = {stated.get("predictor", ""): stated.get("metrics"), **as_mapping(stated.get("others"))}
    return {str(name): as_mapping(scores) for name, scores in found.items() if name}


def legend(summary: Mapping[str, Any]) -> list[str]:
    """Explain the baseline, the positive class and the threshold, if the run has them."""
    lines = [str(summary["scoring"])] if "scoring" in summary else []
    if baseline_scores(summary):
        predictor = summary["baseline"].get("predictor")
        lines.append(f"The baseline is a trivial predictor that always answers {predictor}.")
    for other, scores in list(naive_scores(summary).items())[1:]:
        last = next(reversed(scores), "").partition("/")[0]
        shown = {name: value for name, value in scores.items() if name.startswith(f"{last}/")}
        lines.append(f"Answering {other} gives: {format_metrics(shown).replace('  ', ', ')}.")
    if (name := summary.get("positive_class")) is not None:
        lines.append(f"The positive class is {quoted(str(name))} (task.positive_class).")
    if threshold := as_number(summary.get("threshold")):
        lines.append(f"The threshold is a probability of {threshold:.4g} (task.threshold).")
        if "valid/threshold" in as_mapping(summary.get("metrics")):
            lines.append(
                "That was chosen on the validation set, where each fifth is scored at the "
                "threshold that the other four choose."
            )
    return lines


def verdict(summary: Mapping[str, Any]) -> str:
    """Name the scores on which the model does not beat the baseline. Empty if there are none."""
    if not (names := as_list(as_mapping(summary.get("baseline")).get("not_beaten"))):
        return ""
    where = "every score" if names == list(baseline_scores(summary)) else ", ".join(map(str, names))
    return f"The model is little or no better than the baseline on {where}."
