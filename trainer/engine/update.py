"""The second half of a step: from a summed gradient to the new state.

It is elementwise but for the gradient's norm, so it serves a slice of the weights as it does all.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.engine.lookups import RowGradients
from trainer.engine.loss_scale import LOGGED, LossScaler
from trainer.engine.scalars import Scalar, Scalars, scalars_for
from trainer.optim.optimizer import Optimizer
from trainer.optim.schedules import Schedule
from trainer.runtime.device import is_eager_on_gpu
from trainer.schema.precision import EmaSpec

_TYPICAL_LOSS_RATE = 0.05
_LONGEST_DOT = 2**18
_RESULTS = ("loss", "count", "verdict", "norm")


class Verdict(IntEnum):
    """Whether a step may be applied, or else what is wrong with it."""

    GOOD = 0
    """The step counts. After an overflow, or with an empty batch, it does so with no update."""
    NONFINITE = 1
    SPIKE = 2
    OVERFLOWING = 3
    """One overflow in a row too many."""


_GOOD = Verdict.GOOD.value
_NOTHING = torch.zeros(0)


class Contribution(NamedTuple):
    """What some examples add to a step. All of it is sums, so contributions just add up."""

    gradient: Tensor
    """Of the loss times the scaler's factor, if there is a scaler."""
    buffer_changes: list[Tensor]
    """Each times `counted`, so that buffers move by the mean over passes and ranks."""
    loss: Tensor
    counted: Tensor
    """The count of what the loss is summed over."""
    terms: Sequence[Tensor] = ()
    """Further sums, which are only logged."""
    rows: RowGradients = {}  # noqa: RUF012
    """The gradients of embedding tables, which are no part of `gradient`."""


class Applied(NamedTuple):
    """What an update went by, for the weights that lie outside its state."""

    updates: Scalar
    """Whether the step makes an update."""
    scale: Tensor
    """The factor from the summed gradient to the clipped mean."""
    numbers: Sequence[Tensor]


class UpdateState(NamedTuple):
    """The state that one update hands to the next."""

    weights: Tensor
    slots: list[Tensor]
    buffers: dict[str, Tensor]
    typical_loss: Tensor
    """A running mean, against which spikes are measured; 0 before the first step."""
    scaling: dict[str, Tensor]
    """Empty without a loss scale."""
    average: dict[str, Tensor]
    """Of `weights`, with its number of `updates`. Empty without an average."""
    average_buffers: dict[str, Tensor]


class StepTables(NamedTuple):
    """What the host and the updates of one sink tell each other."""

    numbers: Tensor
    """Per step, the optimizer's scalars."""
    step_cursor: Tensor
    update_cursor: Tensor
    """It falls behind `step_cursor` at each step that makes no update."""
    verdict: Tensor
    """Once it is not `GOOD` it stays so, and further steps change no state."""
    results: Tensor
    """Per step, `_RESULTS`, what the scaler logs, and the task's terms."""


class UpdateResults(NamedTuple):
    """A sink's completed steps, and the verdict on the one after them."""

    losses: list[list[float]]
    """For each: the loss's sum, its count, and the sum of each term."""
    norms: list[float | None]
    scaling: list[dict[str, float]]
    verdict: Verdict


def new_update_state(
    weights: Tensor,
    buffers: dict[str, Tensor],
    optimizer: Optimizer,
    scaler: LossScaler | None,
    ema: EmaSpec,
) -> UpdateState:
    """The state before the first update. It shares `weights` and `buffers`."""
    device, averages = weights.device, ema.decay is not None
    updates = torch.tensor(0, device=device)
    return UpdateState(
        weights=weights,
        slots=optimizer.new_slots(weights),
        buffers=buffers,
        typical_loss=torch.zeros((), device=device),
        scaling=scaler.new_state(device) if scaler else {},
        average={"weights": weights.clone(), "updates": updates} if averages else {},
        average_buffers={
            name: b.clone() for name, b in buffers.items() if averages and b.is_floating_point()
        },
    )


class Update:
    """Checks a step for faults, and applies the optimizer, the loss scale and the average."""

    def __init__(
        self,
        optimizer: Optimizer,
        spike_factor: float | None,
        scaler: LossScaler | None,
        ema: EmaSpec,
    ) -> None:
        self.optimizer = optimizer
        self.spike_factor = spike_factor
        self.scaler = scaler
        self.ema = ema
        self._first_term = len(_RESULTS) + (len(LOGGED) if scaler else 0)

    def new_step_tables(self, steps: int, device: torch.device, terms: int = 0) -> StepTables:
        """Allocate the tables for sinks of at most `steps`, with so many logged `terms`."""
        return StepTables(
            numbers=torch.zeros(steps, len(self.optimizer.numbers(1, 1.0)), device=device),
            step_cursor=torch.zeros(1, dtype=torch.int64, device=device),
            update_cursor=torch.zeros(1, dtype=torch.int64, device=device),
            verdict=torch.zeros((), device=device),
            results=torch.zeros(steps, self._first_term + terms, device=device),
        )

    def prepare(
        self,
        state: UpdateState,
        step_tables: StepTables,
        steps: range,
        skipped: int,
        schedule: Schedule,
    ) -> None:
        """Fill the tables for a sink of these steps.

        `skipped` is the number of earlier steps whose batch was skipped as bad, or was empty.
        """
        if self.scaler:
            skipped += int(state.scaling["skipped"])
        table = np.array([self.optimizer.numbers(step - skipped, schedule(step)) for step in steps])
        step_tables.numbers[: len(steps)] = torch.from_numpy(table)
        step_tables.step_cursor.zero_()
        step_tables.update_cursor.zero_()
        step_tables.verdict.zero_()

    def outcome(self, step_tables: StepTables, steps: int) -> UpdateResults:
        """Read back the results of a sink that called `apply` so many times."""
        rows = step_tables.results[:steps].tolist()  # a host sync
        if verdict := Verdict(int(step_tables.verdict)):
            rows = [row for row in rows if row[2] == Verdict.GOOD]
        logged = slice(len(_RESULTS), self._first_term)
        return UpdateResults(
            losses=[row[:2] + row[self._first_term :] for row in rows],
            norms=[row[3] if math.isfinite(row[3]) else None for row in rows],
            scaling=[scaling_row(*row[logged]) for row in rows] if self.scaler else [],
            verdict=verdict,
        )

    @np.errstate(all="ignore")
    def apply(
        self,
        state: UpdateState,
        step_tables: StepTables,
        total: Contribution,
        squares: Tensor | None = None,
    ) -> Applied:
        """Judge a step and, if it is good, update the state. It can be traced.

        For a slice of the gradient, `squares` is the squared norm of the whole.
        """
        on, scaler = scalars_for(total.loss), self.scaler
        divisor = total.counted * scaler.factor(state.scaling) if scaler else total.counted
        norm = (self.squared_norm(total.gradient) if squares is None else squares).sqrt() / divisor
        summed, count, size = on.read(total.loss), on.read(total.counted), on.read(norm)
        # A batch with no target has nothing to learn from, and is no fault.
        empty = (count == 0) & (summed == 0)
        loss = summed / on.where(empty, 1, count)
        overflow = ~on.isfinite(size) & ~empty
        verdict = self._judge(on, state, step_tables, loss, overflow)
        tried = (verdict == _GOOD) & ~empty
        # A step with no update moves the schedule on, but not the bias correction.
        cursors = step_tables.step_cursor, step_tables.update_cursor
        row = on.spliced_row(step_tables.numbers, *cursors, self.optimizer.scheduled)
        verdict, updates, scale, numbers = on.materialize(
            verdict, tried & ~overflow, self.optimizer.clipping(norm) / divisor, row
        )

        fused = state.weights if self.optimizer.fuses(state.weights) else None
        if fused is not None:
            vectors = fused, total.gradient, *state.slots
            update = partial(self.optimizer.update_fused, vectors, numbers, scale.reciprocal())
            on.call_if(updates, update)
            state = state._replace(weights=_NOTHING, slots=[])  # so that they are not copied

        def move(state: UpdateState) -> None:
            if fused is None:
                self.optimizer.update(state.weights, total.gradient * scale, state.slots, numbers)
            for buffer, change in zip(state.buffers.values(), total.buffer_changes, strict=True):
                buffer.copy_(_moved(buffer, change / total.counted))
            self._average(state, state.weights if fused is None else fused)
            typical = on.read(state.typical_loss)
            drift = (loss - typical) * _TYPICAL_LOSS_RATE
            on.write(state.typical_loss, on.where(typical == 0, loss, typical + drift))

        logged: list[Tensor] = []
        if scaler:
            scaling = scaler.after(state.scaling, torch.as_tensor(overflow))
            on.change_if(tried, state.scaling, lambda old: _assign(old, scaling))
            logged, state = scaler.logged(state.scaling), state._replace(scaling={})
        on.change_if(updates, state, move)
        on.add(step_tables.update_cursor, updates)
        results = [summed, count, verdict, size, *map(on.read, (*logged, *total.terms))]
        on.append(step_tables.results, step_tables.step_cursor, results)
        on.write(step_tables.verdict, verdict)
        return Applied(updates, scale, numbers)

    def squared_norm(self, gradient: Tensor) -> Tensor:
        """Add up the squares of a gradient. On a CPU, one long dot product would be too coarse."""
        if is_eager_on_gpu(gradient):
            norm: Tensor = torch.linalg.vector_norm(gradient)
            return norm.square()
        if not self.optimizer.fuses(gradient):
            return gradient.square().sum()
        if gradient.numel() <= _LONGEST_DOT:
            return gradient.dot(gradient)
        return torch.stack([piece.dot(piece) for piece in gradient.split(_LONGEST_DOT)]).sum()

    def _judge(
        self,
        on: Scalars,
        state: UpdateState,
        step_tables: StepTables,
        loss: Scalar,
        overflow: Scalar,
    ) -> Scalar:
        earlier = verdict = on.read(step_tables.verdict)
        if self.spike_factor is not None:
            typical = on.read(state.typical_loss)
            spiked = (typical > 0) & (loss > self.spike_factor * typical)
            verdict = on.where(spiked, Verdict.SPIKE.value, verdict)
        broken = ~on.isfinite(loss)  # a loss scale has no part in the loss, so cannot mend it
        if self.scaler and self.scaler.spec.drop_overflow_update:
            too_many = overflow & on.read(self.scaler.is_exhausted(state.scaling))
            verdict = on.where(too_many, Verdict.OVERFLOWING.value, verdict)
        else:
            broken = broken | overflow
        verdict = on.where(broken, Verdict.NONFINITE.value, verdict)
        return on.where(earlier == _GOOD, verdict, earlier)

    def _average(self, state: UpdateState, weights: Tensor) -> None:
        """Move the running average towards weights and buffers that have just been updated."""
        if self.ema.decay is None:
            return
        average = state.average["weights"]
        rate = average_rate(self.ema, state.average["updates"].add_(1))
        average.add_(rate * (weights - average))
        for name, old in state.average_buffers.items():
            old.copy_(_moved(old, rate * change_of(old, state.buffers[name])))


def average_rate(ema: EmaSpec, updates: Tensor) -> Tensor | float:
    """The share of the way to the weights that the average goes, at so many updates."""
    assert ema.decay is not None
    return (9 / (10 + updates)).clamp(min=1 - ema.decay) if ema.warmup else 1 - ema.decay


def scaling_row(scale: float, skipped: float) -> dict[str, float]:
    """The loss scale's entries in a row of the log."""
    return dict(zip(LOGGED, (scale, int(skipped)), strict=True))


def change_of(before: Tensor, after: Tensor) -> Tensor:
    """How far a buffer has moved, as float32. A mask may be boolean, or hold infinities."""
    return torch.where(after == before, 0, after.float() - before.float())


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    """A buffer plus a change, which is rounded for a buffer of integers."""
    change = change if buffer.is_floating_point() else change.round()
    return buffer + change.view(buffer.shape).to(buffer.dtype)


def _assign(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        tensors[name].copy_(value)
