"""Keeps a resumed run from comparing new scores with ones of another meaning."""

from collections.abc import Callable, Mapping
from typing import Any

from trainer.checkpoint.format.migration import is_same_score
from trainer.engine.objective import Objective
from trainer.schema.callbacks.deciders import TRAIN_LOSS
from trainer.state import Progress

BEST_WEIGHTS, BEST_CHECKPOINTS = "best weights", "best checkpoints"
"""What goes by an objective, besides the callbacks."""


def adopt_objectives(
    progress: Progress,
    objectives: Mapping[str, Objective],
    score_best: Callable[[], dict[str, Any]],
) -> list[str]:
    """Put the state under these objectives. Returns the names of those that have changed.

    The best weights are scored again, and a callback starts its patience afresh. `score_best` is
    a collective, so it comes before any change to the state.
    """
    now = {name: objective.definition for name, objective in objectives.items()}
    before = progress.objectives
    if now.items() <= before.items():
        return []
    rescored = {} if progress.best_step is None else score_best()

    def has_changed(name: str) -> bool:
        if before:
            return before.get(name, now[name]) != now[name]
        return not is_same_score(objectives[name].metric, progress.best_metrics, rescored)

    changed = list(filter(has_changed, objectives))
    for name in changed:
        for key in ("best", "misses"):
            progress.callbacks.get(name, {}).pop(key, None)
        if objectives[name].metric == TRAIN_LOSS:
            progress.recent_loss = [0.0, 0.0]
    if BEST_WEIGHTS in changed:
        progress.best_metrics = rescored
    if changed:
        # Or a save of this step would be ranked by the old score.
        progress.metrics, progress.metrics_step = {}, None
    progress.objectives = before | now
    return changed
