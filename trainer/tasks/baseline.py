"""The baseline: the scores of a trivial predictor, which gives every example the same answer."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

from trainer.tasks.base import Task

_LEAST_GAIN = 0.01
"""Of the way from the baseline to a perfect score. Luck alone often gains less than this."""


def baseline(
    task: Task, targets: Mapping[str, NDArray[Any]], metrics: Mapping[str, Any]
) -> dict[str, Any]:
    """The baseline for each number in `metrics`, as plain JSON. `targets` is by name of split."""
    scores, not_beaten = {}, []
    for split, own in targets.items():
        if f"{split}/loss" not in metrics:
            continue
        trivial = task.trivial_metrics(own)
        for name, higher_is_better in task.directions().items():
            if (key := f"{split}/{name}") in metrics:
                scores[key] = trivial[name]
                perfect = 1.0 if higher_is_better or name == "perplexity" else 0.0
                if _falls_short(metrics[key], trivial[name], perfect):
                    not_beaten.append(key)
    return {"predictor": task.trivial_predictor, "metrics": scores, "not_beaten": not_beaten}


def _falls_short(value: float | None, trivial: float | None, perfect: float) -> bool:
    # Nothing can beat a perfect score, such as the recall of always saying yes.
    if trivial is None or trivial == perfect:
        return False
    return value is None or (value - trivial) / (perfect - trivial) < _LEAST_GAIN
