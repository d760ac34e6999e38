"""Callbacks that change the learning rate. Each wraps the schedule, which stays a function."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from trainer.engine.callback import Boundary, Callback
from trainer.engine.objective import Objective
from trainer.engine.timeline import Timeline
from trainer.optim.schedules import Schedule
from trainer.plugins import describe
from trainer.schema.callbacks.deciders import LrMilestonesSpec, ReduceLrOnPlateauSpec
from trainer.state import TrainState


class ReduceLrOnPlateau(Callback):
    """Multiplies the learning rate by a factor when a metric stops improving."""

    name = "reduce_lr_on_plateau"

    def __init__(
        self,
        spec: ReduceLrOnPlateauSpec,
        objective: Objective,
        lr: float,
        planned: Schedule,
        steps: range,
        state: TrainState,
        emit: Callable[..., None],
    ) -> None:
        """`steps` are those of the run after its warm-up."""
        self._spec = spec
        self._objective = objective
        self._lr = lr
        self._planned = planned
        self._steps = steps
        self._state = state
        self._emit = emit
        self._untold_factor: float | None = None

    def schedule(self, step: int) -> float:
        state = self._state.progress.callbacks.get(self.name, {})
        # The step that led to a reduction is logged after it, with the rate that it had.
        key = "factor" if step > state.get("reduced_at", 0) else "earlier_factor"
        return self._planned(step) * float(state.get(key, 1.0))

    def after_eval(self, state: dict[str, Any], metrics: Mapping[str, Any]) -> None:
        if state.get("cooldown"):
            state.update(cooldown=state["cooldown"] - 1, misses=0)
        if self._objective.improves(metrics, on=state.get("best", {})):
            metric = self._objective.metric
            state.update(best={metric: metrics[metric]}, misses=0)
        elif not state.get("cooldown") and self._state.progress.step in self._steps:
            state["misses"] = state.get("misses", 0) + 1
            if state["misses"] >= self._spec.patience:
                state.update(cooldown=self._spec.cooldown, misses=0)
                self._reduce(state)

    def after_sink(self, boundary: Boundary) -> None:
        factor, self._untold_factor = self._untold_factor, None
        if factor is not None:
            lr = self._lr * self._planned(min(boundary.step + 1, self._steps[-1])) * factor
            text = f"{self._objective.metric} has stalled, so the learning rate is now {lr:.3g}."
            self._emit("lr_reduced", step=boundary.step, lr=lr, message=text)

    def _reduce(self, state: dict[str, Any]) -> None:
        before = state.get("factor", 1.0)
        floor = self._spec.min_lr / self._lr if self._lr else 1.0
        if before > floor:
            factor = max(before * self._spec.factor, floor)
            state.update(factor=factor, earlier_factor=before, reduced_at=self._state.progress.step)
            self._untold_factor = factor


def with_milestones(
    schedule: Schedule, spec: LrMilestonesSpec, lr: float, timeline: Timeline
) -> Schedule:
    """Wrap `schedule`, so that the rate changes at each milestone."""
    amounts = [int(milestone.amount) for milestone in spec.at]
    by_epoch = spec.at[0].unit == "epochs"
    powers = [spec.factor**number for number in range(1, len(amounts) + 1)]
    factors = [1.0, *([rate / lr for rate in spec.rates] or powers)]

    def changed(step: int) -> float:
        completed = timeline.epoch(step) - 1 if by_epoch else step - 1
        return schedule(step) * factors[sum(amount <= completed for amount in amounts)]

    return changed


def with_function(
    schedule: Schedule,
    function: Callable[[float, int], Any],
    lr: float,
    failure: Callable[[str, str], Exception],
) -> Schedule:
    """Wrap `schedule` in a user's function. `failure` makes an error from a key and a reason."""
    key = "callbacks.lr_function.function"

    def changed(step: int) -> float:
        try:
            rate = function(lr * schedule(step), step)
        except Exception as error:
            raise failure(key, f"For step {step:,} it raised {describe(error)}") from error
        if not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
            raise failure(key, f"For step {step:,} it gave {rate!r}, not a number from 0.")
        return float(rate) / lr

    return changed
