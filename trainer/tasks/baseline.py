"""The baseline: the scores of a trivial predictor, which gives every example the same answer."""

from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray

from trainer.tasks.base import Task
from trainer.tasks.supervised import SupervisedTask

_LEAST_GAIN = 0.01
"""Of the way from the baseline to a perfect score. Luck alone often gains less than this."""


def trivial_metrics(task: Task, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    """The trivial predictor's metrics on a split. Empty without a built-in task and its labels."""
    if not isinstance(task, SupervisedTask) or task.target.field not in arrays:
        return {}
    names = filter(arrays.__contains__, (task.target.field, task.data.weight or ""))
    return task.trivial_metrics({name: torch.tensor(arrays[name]) for name in names})


def baseline(
    task: Task, splits: Mapping[str, Mapping[str, NDArray[Any]]], metrics: Mapping[str, Any]
) -> dict[str, Any]:
    """The fields of a summary that give the baseline of each number in `metrics`."""
    scores, not_beaten = {}, []
    for split, arrays in splits.items():
        found = trivial_metrics(task, arrays) if f"{split}/loss" in metrics else {}
        for name, trivial in found.items():
            if (key := f"{split}/{name}") in metrics and not isinstance(trivial, list):
                scores[key] = trivial
                if _falls_short(task, name, metrics[key], trivial):
                    not_beaten.append(key)
    if not isinstance(task, SupervisedTask):
        return {}
    fields = {"predictor": task.trivial_predictor, "metrics": scores, "not_beaten": not_beaten}
    return {"baseline": fields}


def _falls_short(task: Task, name: str, value: float | None, trivial: float | None) -> bool:
    assert isinstance(task, SupervisedTask)
    higher_is_better = task.higher_is_better(name)
    if trivial is None or higher_is_better is None:
        return False
    if name not in task.own_metrics and (name != "loss" or not isinstance(task.loss, str)):
        # Nothing says what a perfect score of the user's own is.
        return value is None or (value <= trivial if higher_is_better else value >= trivial)
    perfect = 1.0 if higher_is_better or name == "perplexity" else 0.0
    # Nothing can beat a perfect score, such as the recall of always saying yes.
    if trivial == perfect:
        return False
    return value is None or (value - trivial) / (perfect - trivial) < _LEAST_GAIN
