"""End the run when a validation metric stops improving."""

from collections.abc import Mapping
from typing import Any

from trainer.engine.callback import Callback, Stop
from trainer.engine.objective import Objective
from trainer.spec.callbacks import EarlyStoppingSpec


class EarlyStopping(Callback):
    """Settings come from the spec and progress from the state, so a new patience takes effect."""

    name = "early_stopping"

    def __init__(self, spec: EarlyStoppingSpec, objective: Objective) -> None:
        self._spec = spec
        self._objective = objective

    def after_eval(self, state: dict[str, Any], metrics: Mapping[str, Any]) -> Stop | None:
        # Metrics are already reduced, so every worker reaches the same verdict.
        metric = self._objective.metric
        if self._objective.improves(metrics, on=state.get("best", {}), by=self._spec.min_delta):
            state.update(best={metric: metrics[metric]}, misses=0)
            return None
        state["misses"] = misses = state.get("misses", 0) + 1
        if misses < self._spec.patience:
            return None
        return Stop(f"{metric} has not improved in {misses} evaluation{'s' * (misses > 1)}")
