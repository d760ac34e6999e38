"""One training step as functions of tensors, which can be called as they are or traced.

No number that changes from step to step is a Python value here: a cursor picks each step's
examples and learning rate from tables, and its loss goes into another.
"""

from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor
from torch.func import functional_call

from trainer.engine.learner import Learner
from trainer.engine.order import PADDING
from trainer.runtime.noise import PositionalNoise
from trainer.tasks.base import Task

_TYPICAL_LOSS_RATE = 0.05


class Verdict(IntEnum):
    GOOD = 0
    NONFINITE = 1
    SPIKE = 2


class Operands(NamedTuple):
    """Every tensor that a step reads or writes."""

    weights: Tensor
    slots: list[Tensor]
    buffers: dict[str, Tensor]
    constants: dict[str, Tensor]
    typical_loss: Tensor

    inputs: Tensor
    targets: Tensor
    rows: Tensor
    """Per pass, indices into `inputs` and `targets`."""
    keys: Tensor
    """Per pass, each example's key for noise, or `PADDING`."""
    numbers: Tensor
    """Per step, the optimizer's scalars."""
    loss_scale: Tensor
    """A factor on the loss in the backward pass."""

    pass_cursor: Tensor
    step_cursor: Tensor
    bucket: Tensor
    """A packed `Contribution`, between the two halves of a split step."""
    verdict: Tensor
    """Once it is not `GOOD` it stays so, and further steps change no state."""
    results: Tensor
    """Per step: the loss's sum, its count and the verdict."""


class Contribution(NamedTuple):
    """What some examples add to a step. All of it is sums, so contributions just add up."""

    gradient: Tensor
    buffer_changes: list[Tensor]
    """Each times `weight`, so that buffers move by the mean over passes and ranks."""
    loss: Tensor
    weight: Tensor
    """The count of what the loss is summed over."""


class Step:
    def __init__(self, learner: Learner, task: Task, spike_factor: float | None) -> None:
        self.learner = learner
        self.task = task
        self.spike_factor = spike_factor
        buffer_sizes = [buffer.numel() for buffer in learner.buffers.values()]
        self._bucket_parts = [learner.weights.numel(), *buffer_sizes, 1, 1, 1]
        self.bucket_size = sum(self._bucket_parts)

    def whole(self, on: Operands, length: int | None = None) -> None:
        """A step of one pass on one worker."""
        self._update(on, self._contribution(on, length))

    def contribute(self, on: Operands, length: int | None = None) -> None:
        """Fill the bucket from the next pass. Its last number is finite if the gradient is."""
        part = self._contribution(on, length)
        probe = part.gradient.sum() + part.loss
        pieces = [part.gradient, *part.buffer_changes, part.loss, part.weight, probe]
        on.bucket.copy_(torch.cat([piece.reshape(-1) for piece in pieces]))

    def apply(self, on: Operands) -> None:
        """Update from the bucket, once it holds the sum over passes and ranks."""
        gradient, *changes, loss, count, _ = on.bucket.split(self._bucket_parts)
        self._update(on, Contribution(gradient, changes, loss[0], count[0]))

    def _contribution(self, on: Operands, length: int | None) -> Contribution:
        rows, keys = _row(on.rows, on.pass_cursor), _row(on.keys, on.pass_cursor)
        weights = self.learner.by_name(on.weights)
        leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
        buffers = {name: buffer.clone() for name, buffer in on.buffers.items()}
        inputs = on.inputs.index_select(0, rows)
        if length is not None:
            inputs = inputs[:, :length]
        with PositionalNoise(keys):
            outputs = functional_call(self.learner.model, leaves | buffers | on.constants, inputs)
        losses, counts = self.task.losses(outputs, on.targets.index_select(0, rows))
        real = keys != PADDING
        loss, count = torch.where(real, losses, 0).sum(), (counts * real).sum().float()
        gradients = torch.autograd.grad(
            loss * on.loss_scale, list(leaves.values()), materialize_grads=True
        )
        on.pass_cursor.add_(1)
        changes = [_change(before, buffers[name]) * count for name, before in on.buffers.items()]
        gradient = torch.cat([gradient.reshape(-1) for gradient in gradients])
        return Contribution(gradient, changes, loss.detach(), count)

    def _update(self, on: Operands, total: Contribution) -> None:
        optimizer = self.learner.optimizer
        loss = total.loss / total.weight
        norm = total.gradient.square().sum().sqrt() / total.weight
        verdict = self._judge(on, loss, norm)
        # Stacked so that the compiler works them out once, not for each weight.
        scale = optimizer.clipping(norm) / total.weight
        scalars = torch.cat([torch.stack([verdict, scale]), _row(on.numbers, on.step_cursor)])
        verdict, scale, *numbers = scalars.unbind()
        weights, slots = optimizer.update(on.weights, total.gradient * scale, on.slots, numbers)

        drift = (loss - on.typical_loss) * _TYPICAL_LOSS_RATE
        typical_loss = torch.where(on.typical_loss == 0, loss, on.typical_loss + drift)
        buffers = [
            _moved(buffer, change / total.weight)
            for buffer, change in zip(on.buffers.values(), total.buffer_changes, strict=True)
        ]
        good = verdict == Verdict.GOOD.value
        for state, new in zip(
            [on.weights, *on.slots, *on.buffers.values(), on.typical_loss],
            [weights, *slots, *buffers, typical_loss],
            strict=True,
        ):
            state.copy_(torch.where(good, new, state))
        result = torch.stack([total.loss, total.weight, verdict])
        on.results.index_put_((on.step_cursor,), result[None])
        on.verdict.copy_(verdict)
        on.step_cursor.add_(1)

    def _judge(self, on: Operands, loss: Tensor, norm: Tensor) -> Tensor:
        verdict = torch.zeros_like(loss)
        if self.spike_factor is not None:
            spiked = (on.typical_loss > 0) & (loss > self.spike_factor * on.typical_loss)
            verdict = verdict.masked_fill(spiked, Verdict.SPIKE.value)
        verdict = torch.where((loss + norm).isfinite(), verdict, Verdict.NONFINITE.value)
        return torch.where(on.verdict == Verdict.GOOD.value, verdict, on.verdict)


def _row(table: Tensor, cursor: Tensor) -> Tensor:
    return table.index_select(0, cursor)[0]


def _change(before: Tensor, after: Tensor) -> Tensor:
    # A mask may be boolean, or hold infinities.
    return torch.where(after == before, 0, after.float() - before.float())


def _moved(buffer: Tensor, change: Tensor) -> Tensor:
    change = change if buffer.is_floating_point() else change.round()
    return buffer + change.view(buffer.shape).to(buffer.dtype)
