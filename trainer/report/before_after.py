"""A fine-tune beside the model that it began as: its scores, and a few of its answers."""

from collections.abc import Mapping
from typing import Any

from trainer.report.markup import Html, figure, join, note, section, table, tag
from trainer.report.run_files import Goal, RunFiles
from trainer.report.values import as_list, as_mapping, as_number, number, numbers_in, shortened

BEFORE = "before_training"
"""The summary's field for the metrics of step 0."""
_MOST_SAMPLES = 20
_LONGEST_TEXT = 1500


def first_scores(summary: Mapping[str, Any]) -> dict[str, float]:
    """Return the scores before the first step, if the run has them."""
    return numbers_in(summary.get(BEFORE))


def setback(summary: Mapping[str, Any]) -> str:
    """Say so if a finished run's objective is worse than before training."""
    goal = Goal.stated(summary.get("objective"))
    if goal is None or summary.get("status") != "finished":
        return ""
    before = first_scores(summary).get(goal.metric)
    after = as_number(as_mapping(summary.get("metrics")).get(goal.metric))
    if before is None or after is None or after == before:
        return ""
    is_better = (after > before) == goal.higher_is_better
    return "" if is_better else f"The model is worse on {goal.metric} than before training."


def before_and_after(files: RunFiles) -> Html:
    first = {n: s.values[0] for n, s in files.series.items() if "/" in n and 0 in s.steps[:1]}
    rows = [[name, number(value), number(files.metrics.get(name))] for name, value in first.items()]
    now = "After" if files.status == "finished" else "Latest"
    columns = [("Score", "text"), ("Before", "number"), (now, "number")]
    scores = table(columns, rows) if rows else Html()
    return section("Before and after", scores, note(setback(files.summary)), _samples(files))


def _samples(files: RunFiles) -> Html:
    stored = files.json(files.run.sample_answers)
    titles = {"before": "Before training", "after": f"After step {number(stored.get('step'))}"}
    titles["reference"] = "In the data"
    parts = []
    for at, sample in enumerate(as_list(stored.get("samples"))[:_MOST_SAMPLES], start=1):
        answers = (_text(title, sample[key]) for key, title in titles.items() if key in sample)
        prompt = _text(f"Prompt {at}", sample["prompt"])
        parts.append(tag("div.sample", prompt, tag("div.grid", *answers)))
    if parts:
        parts.append(note("Held-out prompts, and the likeliest tokens. A long answer is cut."))
    return join(parts)


def _text(title: str, text: str) -> Html:
    shown = tag("pre", shortened(text, _LONGEST_TEXT), dir="auto") if text else note("No text.")
    return figure(title, shown)
