"""The second half of a step: from a summed gradient to the new state.

It is elementwise but for the gradient's norm, so it serves a slice of the weights as it does all.
"""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.engine.loss_scale import LOGGED, LossScaler
from trainer.optim.optimizer import Optimizer
from trainer.optim.schedules import Schedule
from trainer.runtime.eager import is_readable
from trainer.spec.precision import EmaSpec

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


class Carried(NamedTuple):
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


class Ledger(NamedTuple):
    """What the host and the updates of one sink tell each other."""

    numbers: Tensor
    """Per step, the optimizer's scalars."""
    step_cursor: Tensor
    update_cursor: Tensor
    """With a loss scale, it falls behind `step_cursor` at each overflow."""
    verdict: Tensor
    """Once it is not `GOOD` it stays so, and further steps change no state."""
    results: Tensor
    """Per step, `_RESULTS` and what the scaler logs."""


class Outcome(NamedTuple):
    """A sink's completed steps, and the verdict on the one after them."""

    losses: list[list[float]]
    norms: list[float | None]
    scaling: list[dict[str, float]]
    verdict: Verdict


def new_carried(
    weights: Tensor,
    buffers: dict[str, Tensor],
    optimizer: Optimizer,
    scaler: LossScaler | None,
    ema: EmaSpec,
) -> Carried:
    device, averages = weights.device, ema.decay is not None
    updates = torch.tensor(0, device=device)
    return Carried(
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

    def new_ledger(self, steps: int, device: torch.device) -> Ledger:
        results = len(_RESULTS) + (len(LOGGED) if self.scaler else 0)
        return Ledger(
            numbers=torch.zeros(steps, len(self.optimizer.numbers(1, 1.0)), device=device),
            step_cursor=torch.zeros(1, dtype=torch.int64, device=device),
            update_cursor=torch.zeros(1, dtype=torch.int64, device=device),
            verdict=torch.zeros((), device=device),
            results=torch.zeros(steps, results, device=device),
        )

    def aim(
        self, state: Carried, ledger: Ledger, steps: range, skipped: int, schedule: Schedule
    ) -> None:
        """Before a sink. `skipped` is the number of earlier steps whose batch was passed over."""
        if self.scaler:
            skipped += int(state.scaling["skipped"])
            ledger.update_cursor.zero_()
        table = np.array([self.optimizer.numbers(step - skipped, schedule(step)) for step in steps])
        ledger.numbers[: len(steps)] = torch.from_numpy(table)
        ledger.step_cursor.zero_()
        ledger.verdict.zero_()

    def outcome(self, ledger: Ledger, steps: int) -> Outcome:
        """After a sink of so many calls of `apply`."""
        rows = ledger.results[:steps].tolist()  # a host sync
        if verdict := Verdict(int(ledger.verdict)):
            rows = [row for row in rows if row[2] == Verdict.GOOD]
        return Outcome(
            losses=[row[:2] for row in rows],
            norms=[row[3] if math.isfinite(row[3]) else None for row in rows],
            scaling=[scaling_row(*row[len(_RESULTS) :]) for row in rows] if self.scaler else [],
            verdict=verdict,
        )

    def apply(
        self, state: Carried, ledger: Ledger, total: Contribution, squares: Tensor | None = None
    ) -> None:
        """It can be traced. For a slice of the gradient, `squares` is the whole's squared norm."""
        if is_readable(total.loss) and not self.scaler:
            self._apply_at_once(state, ledger, total, squares)
        else:
            self._apply_masked(state, ledger, total, squares)

    def _apply_at_once(
        self, state: Carried, ledger: Ledger, total: Contribution, squares: Tensor | None
    ) -> None:
        """The bits of `_apply_masked`, from fewer operators: the verdict comes first."""
        squares = total.gradient.square().sum() if squares is None else squares
        norm = squares.sqrt() / total.weight
        cursor, typical = ledger.step_cursor.numpy(), state.typical_loss.numpy()
        summed, count = np.float32(total.loss.item()), np.float32(total.weight.item())
        verdict = Verdict(int(ledger.verdict))
        with np.errstate(all="ignore"):
            loss = summed / count
            if not verdict and not np.isfinite(loss + norm.item()):
                verdict = Verdict.NONFINITE
            if not verdict and self.spike_factor is not None and typical > 0:
                verdict = Verdict.SPIKE if loss > self.spike_factor * typical else verdict
        if verdict:
            ledger.verdict.fill_(verdict.value)
        else:
            gradient = total.gradient * (self.optimizer.clipping(norm) / total.weight)
            numbers = ledger.numbers[int(cursor[0])].unbind()
            self.optimizer.update(state.weights, gradient, state.slots, numbers)
            buffers = _moved_buffers(state, total)
            moved = zip(state.buffers.values(), buffers.values(), strict=True)
            for tensor, new in [*moved, *self._averaged(state, state.weights, buffers)]:
                tensor.copy_(new)
            typical[()] = typical + (loss - typical) * _TYPICAL_LOSS_RATE if typical else loss
        ledger.results.numpy()[cursor[0]] = summed, count, verdict.value, norm.item()
        cursor += 1

    def _apply_masked(
        self, state: Carried, ledger: Ledger, total: Contribution, squares: Tensor | None
    ) -> None:
        loss = total.loss / total.weight
        divisor = total.weight * self.scaler.factor(state.scaling) if self.scaler else total.weight
        norm = (total.gradient.square().sum() if squares is None else squares).sqrt() / divisor
        verdict = self._judge(state, ledger, loss, norm)
        # Stacked so that the compiler works them out once, not for each weight.
        scale = self.optimizer.clipping(norm) / divisor
        scalars = torch.cat([torch.stack([verdict, scale]), self._numbers(ledger)])
        verdict, scale, *numbers = scalars.unbind()
        weights, slots = state.weights.clone(), [slot.clone() for slot in state.slots]
        self.optimizer.update(weights, total.gradient * scale, slots, numbers)

        drift = (loss - state.typical_loss) * _TYPICAL_LOSS_RATE
        typical_loss = torch.where(state.typical_loss == 0, loss, state.typical_loss + drift)
        buffers = _moved_buffers(state, total)
        changes = [
            (state.weights, weights),
            *zip(state.slots, slots, strict=True),
            *zip(state.buffers.values(), buffers.values(), strict=True),
            (state.typical_loss, typical_loss),
            *self._averaged(state, weights, buffers),
        ]
        updates = good = verdict == Verdict.GOOD.value
        result = [total.loss, total.weight, verdict, norm]
        if self.scaler:
            updates = good & norm.isfinite()
            scaling = self.scaler.after(state.scaling, overflow=~norm.isfinite())
            _commit(good, [(state.scaling[name], new) for name, new in scaling.items()])
            result += self.scaler.logged(scaling)
            ledger.update_cursor.add_(updates)
        _commit(updates, changes)
        ledger.results.index_put_((ledger.step_cursor,), torch.stack(result)[None])
        ledger.verdict.copy_(verdict)
        ledger.step_cursor.add_(1)

    def _judge(self, state: Carried, ledger: Ledger, loss: Tensor, norm: Tensor) -> Tensor:
        verdict = torch.zeros_like(loss)
        if self.spike_factor is not None:
            spiked = (state.typical_loss > 0) & (loss > self.spike_factor * state.typical_loss)
            verdict = verdict.masked_fill(spiked, Verdict.SPIKE.value)
        if self.scaler and self.scaler.spec.drop_overflow_update:
            too_many = ~norm.isfinite() & self.scaler.is_exhausted(state.scaling)
            verdict = verdict.masked_fill(too_many, Verdict.OVERFLOWING.value)
            finite = loss.isfinite()  # the scale has no part in the loss, so cannot mend it
        else:
            finite = (loss + norm).isfinite()
        verdict = torch.where(finite, verdict, Verdict.NONFINITE.value)
        return torch.where(ledger.verdict == Verdict.GOOD.value, verdict, ledger.verdict)

    def _numbers(self, ledger: Ledger) -> Tensor:
        by_step = row_at(ledger.numbers, ledger.step_cursor)
        if not self.scaler:
            return by_step
        # An overflow moves the schedule on, but not the bias correction.
        by_update, split = row_at(ledger.numbers, ledger.update_cursor), self.optimizer.scheduled
        return torch.cat([by_step[:split], by_update[split:]])

    def _averaged(
        self, state: Carried, weights: Tensor, buffers: Mapping[str, Tensor]
    ) -> list[tuple[Tensor, Tensor]]:
        if self.ema.decay is None:
            return []
        average, updates = state.average["weights"], state.average["updates"] + 1
        rate: Tensor | float = 1 - self.ema.decay
        if self.ema.warmup:
            rate = (9 / (10 + updates)).clamp(min=1 - self.ema.decay)
        return [
            (average, average + rate * (weights - average)),
            (state.average["updates"], updates),
            *(
                (old, _moved(old, rate * change_of(old, buffers[name])))
                for name, old in state.average_buffers.items()
            ),
        ]


def scaling_row(scale: float, skipped: float) -> dict[str, float]:
    return dict(zip(LOGGED, (scale, int(skipped)), strict=True))


def row_at(table: Tensor, cursor: Tensor) -> Tensor:
    return table[int(cursor)] if is_readable(cursor) else table.index_select(0, cursor)[0]


def change_of(before: Tensor, after: Tensor) -> Tensor:
    """Of a buffer. A mask may be boolean, or hold infinities."""
    return torch.where(after == before, 0, after.float() - before.float())


def _moved_buffers(state: Carried, total: Contribution) -> dict[str, Tensor]:
    return {
        name: _moved(buffer, change / total.weight)
        for (name, buffer), change in zip(state.buffers.items(), total.buffer_changes, strict=True)
    }


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    change = change if buffer.is_floating_point() else change.round()
    return buffer + change.view(buffer.shape).to(buffer.dtype)


def _commit(condition: Tensor, changes: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, new in changes:
        tensor.copy_(torch.where(condition, new, tensor))
