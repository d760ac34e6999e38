"""The baseline: the scores of a trivial predictor, which gives every example the same answer."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from trainer.tasks.base import Task

_LEAST_GAIN = 0.01
"""Of the way from the baseline to a perfect score. Luck alone often gains less than this."""
_UNBEATABLE = "ece"
"""One answer for all, at the classes' shares, is calibrated by its making."""


def trivial_metrics(task: Task, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """Score the trivial predictor on a split. Empty if there is none, or no labels are at hand."""
    target, weight = task.data.target, task.data.weight
    if not task.trivial_predictor or not target or target.field not in arrays:
        return {}
    names = [name for name in (target.field, weight, *task.data.extras) if name and name in arrays]
    return task.trivial_metrics({name: torch.tensor(arrays[name]) for name in names})


def baseline(
    task: Task, splits: Mapping[str, Mapping[str, NDArray[Any]]], metrics: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the fields of a summary that give the baseline of each number in `metrics`."""
    if not task.trivial_predictor:
        return {}
    scores, not_beaten = {}, []
    for split, arrays in splits.items():
        found = trivial_metrics(task, arrays) if f"{split}/loss" in metrics else {}
        for name, trivial in found.items():
            if (key := f"{split}/{name}") in metrics and not isinstance(trivial, list):
                scores[key] = trivial
                if _falls_short(task, name, metrics[key], trivial):
                    not_beaten.append(key)
    fields = {"predictor": task.trivial_predictor, "metrics": scores, "not_beaten": not_beaten}
    return {"baseline": fields}


def naive_baseline(
    task: Task, scores: Mapping[str, Mapping[str, Any]], metrics: Mapping[str, Any]
) -> dict[str, Any]:
    """As `baseline`, from the `scores` of each naive predictor. The one of least loss leads."""
    loss = next((key for key in metrics if key.endswith("/loss")), None)
    if loss is None:
        return {}
    best, *others = sorted(scores, key=lambda name: scores[name][loss] or 0)
    not_beaten = [
        key
        for key in scores[best]
        if any(
            _falls_short(task, key.partition("/")[2], metrics.get(key), own[key])
            for own in scores.values()
        )
    ]
    fields = {"predictor": best, "metrics": scores[best], "not_beaten": not_beaten}
    return {"baseline": fields | {"others": {name: scores[name] for name in others}}}


def _falls_short(task: Task, name: str, value: float | None, trivial: float | None) -> bool:
    higher_is_better, perfect = task.higher_is_better(name), task.perfect_score(name)
    # Nothing can beat a perfect score, such as the recall of always saying yes.
    if trivial is None or higher_is_better is None or trivial == perfect:
        return False
    if name.rpartition("/")[2] == _UNBEATABLE:
        return False
    if value is None:
        return True
    if perfect is None:
        return value <= trivial if higher_is_better else value >= trivial
    return (value - trivial) / (perfect - trivial) < _LEAST_GAIN
