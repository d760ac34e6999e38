"""`callbacks.early_stopping`."""

from collections.abc import Callable, Mapping
from typing import Any

from trainer.engine.callback import Callback, Stop
from trainer.engine.objective import Objective
from trainer.schema.callbacks.deciders import EarlyStoppingSpec
from trainer.wording import counted


class EarlyStopping(Callback):
    """Ends the run when a metric stops improving.

    Settings come from the spec and progress from the state, so a new patience takes effect on
    resume.
    """

    name = "early_stopping"

    def __init__(
        self,
        spec: EarlyStoppingSpec,
        objective: Objective,
        warming_up: Callable[[], bool] = lambda: False,
    ) -> None:
        self._spec = spec
        self._objective = objective
        self._warming_up = warming_up

    def after_eval(self, state: dict[str, Any], metrics: Mapping[str, Any]) -> Stop | None:
        # Metrics are already reduced, so every worker reaches the same verdict.
        objective, baseline = self._objective, self._spec.baseline
        metric = objective.metric
        beats_baseline = objective.improves(metrics, on={metric: baseline})
        if objective.improves(metrics, on=state.get("best", {})):
            state["best"] = {metric: metrics[metric]}
            if beats_baseline:
                state["misses"] = 0
                return None
        if self._warming_up():
            return None
        state["misses"] = misses = state.get("misses", 0) + 1
        if misses < self._spec.patience:
            return None
        never = not objective.improves(state.get("best", {}), on={metric: baseline})
        failure = f"beaten {baseline:g}" if baseline is not None and never else "improved"
        return Stop(f"{metric} has not {failure} in {counted(misses, 'evaluation')}")
