"""The second half of a step: from a summed gradient to the new state.

It is elementwise but for the gradient's norm, so it serves a slice of the weights as it does all.
"""

import math
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.engine.loss_scale import LOGGED, LossScaler
from trainer.engine.scalars import Scalar, Scalars, scalars_for
from trainer.optim.optimizer import Optimizer
from trainer.optim.schedules import Schedule
from trainer.runtime.device import is_readable
from trainer.schema.precision import EmaSpec

_TYPICAL_LOSS_RATE = 0.05
_RESULTS = ("loss", "count", "verdict", "norm")


class Verdict(IntEnum):
    GOOD = 0
    """The step counts. After an overflow it does so with no update."""
    NONFINITE = 1
    SPIKE = 2
    OVERFLOWING = 3
    """One overflow in a row too many."""


class Contribution(NamedTuple):
    """What some examples add to a step. All of it is sums, so contributions just add up."""

    gradient: Tensor
    """Of the loss times the scaler's factor, if there is a scaler."""
    buffer_changes: list[Tensor]
    """Each times `weight`, so that buffers move by the mean over passes and ranks."""
    loss: Tensor
    weight: Tensor
    """The count of what the loss is summed over."""
    terms: Sequence[Tensor] = ()
    """Further sums, which are only logged."""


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
    """With a loss scale, it falls behind `step_cursor` at each overflow."""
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
        """Before a sink. `skipped` is the number of earlier steps whose batch was passed over."""
        if self.scaler:
            skipped += int(state.scaling["skipped"])
            step_tables.update_cursor.zero_()
        table = np.array([self.optimizer.numbers(step - skipped, schedule(step)) for step in steps])
        step_tables.numbers[: len(steps)] = torch.from_numpy(table)
        step_tables.step_cursor.zero_()
        step_tables.verdict.zero_()

    def outcome(self, step_tables: StepTables, steps: int) -> UpdateResults:
        """After a sink of so many calls of `apply`."""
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
    ) -> None:
        """Judge a step and, if it is good, update the state. It can be traced.

        For a slice of the gradient, `squares` is the squared norm of the whole.
        """
        on, scaler = scalars_for(total.loss), self.scaler
        divisor = total.weight * scaler.factor(state.scaling) if scaler else total.weight
        norm = (total.gradient.square().sum() if squares is None else squares).sqrt() / divisor
        summed, count, size = on.read(total.loss), on.read(total.weight), on.read(norm)
        # A batch with no target has nothing to learn from, and is no fault.
        empty = (count == 0) & (summed == 0)
        loss = summed / on.where(empty, 1, count)
        overflow = ~on.isfinite(size) & ~empty
        verdict = self._judge(on, state, step_tables, loss, overflow)
        verdict, scale, numbers = on.once(
            verdict, self.optimizer.clipping(norm) / divisor, self._numbers(step_tables)
        )
        good = verdict == Verdict.GOOD.value
        updates = good & ~empty

        def move(state: UpdateState) -> None:
            self.optimizer.update(state.weights, total.gradient * scale, state.slots, numbers)
            for buffer, change in zip(state.buffers.values(), total.buffer_changes, strict=True):
                buffer.copy_(_moved(buffer, change / total.weight))
            self._average(state)
            typical = on.read(state.typical_loss)
            drift = (loss - typical) * _TYPICAL_LOSS_RATE
            on.write(state.typical_loss, on.where(typical == 0, loss, typical + drift))

        logged: list[Tensor] = []
        if scaler:
            scaling = scaler.after(state.scaling, torch.as_tensor(overflow))
            on.change_if(updates, state.scaling, lambda old: _assign(old, scaling))
            logged = scaler.logged(state.scaling)
            step_tables.update_cursor.add_(torch.as_tensor(good & ~overflow))
            updates = updates & ~overflow
        on.change_if(updates, state._replace(scaling={}), move)
        results = [summed, count, verdict, size, *map(on.read, (*logged, *total.terms))]
        on.append(step_tables.results, step_tables.step_cursor, results)
        on.write(step_tables.verdict, verdict)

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
        return on.where(earlier == Verdict.GOOD.value, verdict, earlier)

    def _numbers(self, step_tables: StepTables) -> Tensor:
        by_step = row_at(step_tables.numbers, step_tables.step_cursor)
        if not self.scaler:
            return by_step
        # An overflow moves the schedule on, but not the bias correction.
        by_update, split = (
            row_at(step_tables.numbers, step_tables.update_cursor),
            self.optimizer.scheduled,
        )
        return torch.cat([by_step[:split], by_update[split:]])

    def _average(self, state: UpdateState) -> None:
        """Move the running average towards weights and buffers that have just been updated."""
        if self.ema.decay is None:
            return
        average, updates = state.average["weights"], state.average["updates"].add_(1)
        rate: Tensor | float = 1 - self.ema.decay
        if self.ema.warmup:
            rate = (9 / (10 + updates)).clamp(min=1 - self.ema.decay)
        average.add_(rate * (state.weights - average))
        for name, old in state.average_buffers.items():
            old.copy_(_moved(old, rate * change_of(old, state.buffers[name])))


def scaling_row(scale: float, skipped: float) -> dict[str, float]:
    return dict(zip(LOGGED, (scale, int(skipped)), strict=True))


def row_at(table: Tensor, cursor: Tensor) -> Tensor:
    return table[int(cursor)] if is_readable(cursor) else table.index_select(0, cursor)[0]


def change_of(before: Tensor, after: Tensor) -> Tensor:
    """Of a buffer. A mask may be boolean, or hold infinities."""
    return torch.where(after == before, 0, after.float() - before.float())


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    change = change if buffer.is_floating_point() else change.round()
    return buffer + change.view(buffer.shape).to(buffer.dtype)


def _assign(tensors: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    for name, value in values.items():
        tensors[name].copy_(value)
