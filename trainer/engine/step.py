"""One training step as functions of tensors, which can be called as they are or traced.

No number that changes from step to step is a Python value here: a cursor picks each step's
examples and learning rate from tables, and its loss goes into another.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.engine.batch import MicroBatch, gather, sum_losses, unpadded
from trainer.engine.learner import Learner
from trainer.engine.update import Contribution, StepTables, Update, UpdateState, change_of, row_at
from trainer.engine.wrapping import Wrapping
from trainer.runtime.calling import call
from trainer.runtime.device import is_readable
from trainer.signature import Field
from trainer.tasks.base import Task


class Operands(NamedTuple):
    """Every tensor that a step reads or writes."""

    state: UpdateState
    constants: dict[str, Tensor]
    step_tables: StepTables

    tables: dict[str, Tensor]
    """The examples, by field."""
    rows: Tensor
    """Per pass, indices into `tables`."""
    keys: Tensor
    """Per pass, each example's key for noise, or `PADDING`."""
    pass_cursor: Tensor
    injected_factor: Tensor
    """A factor on this rank's loss: 1, unless a fault is injected."""
    bucket: Tensor
    """A packed `Contribution`, between the two halves of a step."""

    @property
    def weights(self) -> Tensor:
        return self.state.weights

    @property
    def step_cursor(self) -> Tensor:
        return self.step_tables.step_cursor


class Step:
    def __init__(
        self,
        learner: Learner,
        task: Task,
        fields: Mapping[str, Field],
        spike_factor: float | None,
        wrapping: Wrapping | None = None,
    ) -> None:
        self.learner = learner
        self.task = task
        self._fields = fields
        self.update = Update(learner.optimizer, spike_factor, learner.scaler, learner.ema)
        self._wrapping = wrapping or Wrapping(learner.model)
        self._held: list[Contribution] = []
        self._holder = _Holder(learner.model)
        self._parameters: dict[str, Tensor] = {
            name: p for name, p in learner.model.named_parameters() if p.requires_grad
        }
        buffer_sizes = [buffer.numel() for buffer in learner.buffers.values()]
        self._bucket_parts = [learner.weights.numel(), *buffer_sizes, 2 + len(task.logged_terms), 1]
        self.bucket_size = sum(self._bucket_parts)

    def whole(self, on: Operands, length: int | None = None) -> None:
        """A step of one pass on one worker."""
        self._update(on, self._next_contribution(on, length))

    def contribute(self, on: Operands, length: int | None = None) -> None:
        """Fill the bucket from the next pass. Its last number is finite unless it is at fault."""
        part, scaler = self._next_contribution(on, length), self.learner.scaler
        may_overflow = scaler and scaler.spec.drop_overflow_update
        probe = part.loss if may_overflow else part.gradient.sum() + part.loss
        pieces = [part.gradient, *part.buffer_changes, part.loss, part.weight, *part.terms, probe]
        on.bucket.copy_(torch.cat([piece.reshape(-1) for piece in pieces]))

    def apply(self, on: Operands) -> None:
        """Update from the bucket, once it holds the sum over passes and ranks."""
        gradient, *changes, sums, _ = on.bucket.split(self._bucket_parts)
        loss, count, *terms = sums.unbind()
        self._update(on, Contribution(gradient, changes, loss, count, terms))

    def hold(self, on: Operands, length: int | None = None) -> None:
        """The first half of `whole`, which changes no state. It cannot be traced."""
        self._held.append(self._next_contribution(on, length))

    def apply_held(self, on: Operands) -> None:
        self._update(on, self._held.pop())

    def trial(self, batch: MicroBatch) -> Contribution:
        """An eager pass at the present weights, which changes no state. No loss scale is in it."""
        learner = self.learner
        one = torch.ones((), device=learner.device)
        part = self._contribution(learner.update_state, learner.constants, batch, one)
        factor = learner.scaler.factor(learner.update_state.scaling) if learner.scaler else one
        return part._replace(gradient=part.gradient / factor)

    def _update(self, on: Operands, total: Contribution) -> None:
        self.update.apply(on.state, on.step_tables, total)

    def _next_contribution(self, on: Operands, length: int | None) -> Contribution:
        rows, keys = row_at(on.rows, on.pass_cursor), row_at(on.keys, on.pass_cursor)
        batch = MicroBatch(gather(on.tables, rows, self._fields, length), keys)
        part = self._contribution(on.state, on.constants, batch, on.injected_factor)
        cursor = on.pass_cursor.numpy() if is_readable(on.pass_cursor) else on.pass_cursor
        cursor += 1
        return part

    def _contribution(
        self, state: UpdateState, constants: dict[str, Tensor], batch: MicroBatch, factor: Tensor
    ) -> Contribution:
        scaler, task = self.learner.scaler, self.task
        batch = unpadded(batch) if task.averages else batch
        buffers = {name: buffer.clone() for name, buffer in state.buffers.items()}
        if state is self.learner.update_state:  # its weights are in the model already
            leaves, swapped = self._parameters, buffers
        else:
            weights = self.learner.by_name(state.weights)
            leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
            swapped = leaves | buffers | constants

        def both_passes() -> Contribution:
            with self._wrapping.forward_pass(batch.keys):
                outputs = call(self.learner.model, task.feed(batch.fields))
            loss, count, terms = sum_losses(task, outputs, batch)
            scaled = loss if is_readable(factor) and factor.item() == 1 else loss * factor
            if scaler:
                # An injected fault shows in the loss too, or it would pass for an overflow.
                loss, scaled = scaled, scaled * scaler.factor(state.scaling)
            gradients = torch.autograd.grad(scaled, list(leaves.values()), materialize_grads=True)
            changes = [change_of(old, buffers[name]) * count for name, old in state.buffers.items()]
            gradient = torch.cat([gradient.flatten() for gradient in gradients])
            return Contribution(gradient, changes, loss.detach(), count, terms)

        tensors = {f"model.{name}": tensor for name, tensor in swapped.items()}
        with self._wrapping.installed():
            if not tensors:
                return both_passes()
            part: Contribution = functional_call(self._holder, tensors, both_passes)
        return part


class _Holder(nn.Module):
    """Keeps `functional_call`'s tensors in the model for the backward pass, which may recompute."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], Contribution]) -> Contribution:
        return work()
