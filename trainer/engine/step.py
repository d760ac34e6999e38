"""One training step as functions of tensors, which can be called as they are or traced.

No number that changes from step to step is a Python value here: a cursor picks each step's
examples and learning rate from tables, and its loss goes into another.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from trainer.engine import piecewise
from trainer.engine.batch import MicroBatch, gather, sum_losses, unpadded
from trainer.engine.folds import training_outputs
from trainer.engine.learner import Learner
from trainer.engine.lookups import RowGradients, RowSums
from trainer.engine.pass_context import PassContext
from trainer.engine.scalars import row_at, scalars_for
from trainer.engine.update import Contribution, StepTables, Update, UpdateState, change_of
from trainer.engine.whole_batch import WholeBatch
from trainer.runtime.calling import Outputs
from trainer.runtime.device import is_readable
from trainer.runtime.replay import Replay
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
    row_gradients: RowGradients = {}  # noqa: RUF012
    """Where a compiled pass leaves the gradients of embedding tables."""

    @property
    def weights(self) -> Tensor:
        return self.state.weights

    @property
    def step_cursor(self) -> Tensor:
        return self.step_tables.step_cursor


class Step:
    """The forward pass, backward pass and update of a whole model.

    One worker with one pass calls `whole` if compiled, or else `hold` and `apply_held`. Otherwise
    it calls `contribute` for each pass, adds up the buckets, and calls `apply`. The gradients of
    embedding tables go around the bucket: the first halves return them, and the second take them.
    If the task compares examples, `whole_batch.begin` comes before a step's first pass.
    """

    def __init__(
        self,
        learner: Learner,
        task: Task,
        fields: Mapping[str, Field],
        spike_factor: float | None,
        pass_context: PassContext | None = None,
    ) -> None:
        self.learner = learner
        self.task = task
        self._fields = fields
        self.update = Update(learner.optimizer, spike_factor, learner.scaler, learner.ema)
        self._pass_context = pass_context or PassContext(learner.model)
        self.is_large = len(learner.weights) > piecewise.PIECE
        """If so, an eager step holds no second vector like the weights: it calls `accumulate`."""
        self._piecewise = None
        has_temporaries = not learner.optimizer.fuses(learner.weights) or learner.average
        if self.is_large and has_temporaries and learner.optimizer.is_elementwise:
            self._piecewise = piecewise.PiecewiseUpdate(learner, spike_factor)
        self.whole_batch = WholeBatch(task) if task.compares_examples else None
        self._sum_losses = (
            self.whole_batch.sum_losses if self.whole_batch else partial(sum_losses, task)
        )
        self._held: list[Contribution] = []
        self._holder = _BothPasses(learner.model)
        self._parameters: dict[str, Tensor] = {
            name: learner.model.get_parameter(name) for name in learner.by_name(learner.weights)
        }
        buffer_sizes = [buffer.numel() for buffer in learner.buffers.values()]
        self._bucket_parts = [learner.weights.numel(), *buffer_sizes, 2 + len(task.logged_terms), 1]
        self.bucket_size = sum(self._bucket_parts)

    def whole(self, on: Operands, length: int | None = None) -> None:
        """Take a step of one pass on one worker."""
        self._update(on, self._next_contribution(on, length))

    def contribute(self, on: Operands, length: int | None = None) -> RowGradients:
        """Fill the bucket from the next pass. Its last number is finite unless it is at fault."""
        part = self._next_contribution(on, length)
        on.bucket.copy_(torch.cat([part.gradient, *self._after_gradient(part)]))
        return part.rows

    def accumulate(
        self, on: Operands, length: int | None = None, probes: bool = True
    ) -> RowGradients:
        """Do as `contribute`, but add to the bucket, a parameter at a time. It cannot be traced.

        Unless it `probes`, which a lone worker need not, the last number goes by the loss alone.
        """
        gradient, rest = on.bucket.tensor_split([len(on.weights)])
        part = self._next_contribution(on, length, gradient)
        rest.add_(torch.cat(self._after_gradient(part, probes)))
        return part.rows

    def apply(self, on: Operands, rows: Mapping[str, RowSums] | None = None) -> None:
        """Update from the bucket, once it holds the sum over passes and ranks."""
        gradient, *changes, sums, _ = on.bucket.split(self._bucket_parts)
        loss, count, *terms = sums.unbind()
        self._update(on, Contribution(gradient, changes, loss, count, terms), rows)

    def hold(self, on: Operands, length: int | None = None) -> RowGradients:
        """Run the first half of `whole`, which changes no state. It cannot be traced."""
        self._held.append(self._next_contribution(on, length))
        return self._held[-1].rows

    def replaying_hold(self, on: Operands, length: int | None = None) -> Callable[[], object]:
        """Record a pass, and return what does as `hold` by replaying it. See `Replay`."""
        try:
            replay = Replay(partial(self._next_contribution, on, length))
        finally:
            on.pass_cursor.zero_()
        return lambda: self._held.append(replay())

    def apply_held(self, on: Operands, rows: Mapping[str, RowSums] | None = None) -> None:
        """Run the second half of `whole`."""
        self._update(on, self._held.pop(), rows)

    def trial(self, batch: MicroBatch) -> Contribution:
        """Run an eager pass that changes no state. Its gradient has no loss scale in it."""
        learner = self.learner
        one = torch.ones((), device=learner.device)
        part = self._contribution(learner.update_state, learner.constants, batch, one)
        factor = learner.scaler.factor(learner.update_state.scaling) if learner.scaler else one
        rows = {name: g._replace(values=g.values / factor) for name, g in part.rows.items()}
        return part._replace(gradient=part.gradient / factor, rows=rows)

    def _after_gradient(self, part: Contribution, probes: bool = True) -> list[Tensor]:
        """The rest of a bucket, flattened."""
        scaler = self.learner.scaler
        probes &= not (scaler and scaler.spec.drop_overflow_update)  # an overflow is no fault
        probe = part.gradient.sum() + part.loss if probes else part.loss
        for rows in part.rows.values() if probes else ():
            probe = probe + rows.values.sum()
        pieces = [*part.buffer_changes, part.loss, part.counted, *part.terms, probe]
        return [piece.reshape(-1) for piece in pieces]

    @torch.no_grad()
    def outputs(self, batch: MicroBatch) -> Outputs:
        """Run a pass's forward half alone, with the noise of the whole pass. No state changes."""
        model, buffers = self.learner.model, self.learner.update_state.buffers
        copies = {f"model.{name}": buffer.clone() for name, buffer in buffers.items()}
        forward = partial(training_outputs, model, self.task, batch.fields)
        with self._pass_context.installed(), self._pass_context.forward_pass(batch.keys):
            return functional_call(self._holder, copies, (forward,))

    def _update(
        self, on: Operands, total: Contribution, rows: Mapping[str, RowSums] | None = None
    ) -> None:
        update: Update | piecewise.PiecewiseUpdate = self.update
        if self._piecewise and on.state is self.learner.update_state:  # so it is not traced
            update = self._piecewise
        squares = self.update.squared_norm(total.gradient)
        for sums in (rows or {}).values():
            squares = squares + sums.squares
        applied = update.apply(on.state, on.step_tables, total, squares)
        if rows:
            self.learner.embeddings.update(on.state, rows, applied)

    def _next_contribution(
        self, on: Operands, length: int | None, into: Tensor | None = None
    ) -> Contribution:
        rows, keys = row_at(on.rows, on.pass_cursor), row_at(on.keys, on.pass_cursor)
        batch = MicroBatch(gather(on.tables, rows, self._fields, length), keys)
        part = self._contribution(on.state, on.constants, batch, on.injected_factor, into)
        scalars_for(on.pass_cursor).add(on.pass_cursor, 1)
        return part

    def _contribution(
        self,
        state: UpdateState,
        constants: dict[str, Tensor],
        batch: MicroBatch,
        factor: Tensor,
        into: Tensor | None = None,
    ) -> Contribution:
        """Run a pass. Its gradient is a new vector, or is added `into` one."""
        scaler, task, lookups = self.learner.scaler, self.task, self.learner.embeddings.lookups
        batch = unpadded(batch) if task.averages else batch
        buffers = {name: buffer.clone() for name, buffer in state.buffers.items()}
        if state is self.learner.update_state:  # its weights are in the model already
            leaves, swapped = self._parameters, buffers
        else:
            weights = self.learner.by_name(state.weights)
            leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
            swapped = leaves | buffers | constants

        def both_passes() -> Contribution:
            with self._pass_context.forward_pass(batch.keys):
                outputs = training_outputs(self.learner.model, task, batch.fields)
            loss, count, terms = self._sum_losses(outputs, batch)
            scaled = loss if is_readable(factor) and factor.item() == 1 else loss * factor
            if scaler:
                # An injected fault shows in the loss too, or it would pass for an overflow.
                loss, scaled = scaled, scaled * scaler.factor(state.scaling)
            if not scaled.requires_grad and not count:  # a task's plain zeros for an empty pass
                scaled = scaled.detach().requires_grad_()
            if into is None:
                wanted, dense = [*leaves.values(), *lookups.leaves], len(leaves)
                found = torch.autograd.grad(scaled, wanted, materialize_grads=True)
                gradient = torch.cat([each.flatten() for each in found[:dense]] or [state.weights])
                of_rows = found[dense:]
            else:
                views = self.learner.by_name(gradient := into).values()
                of_rows = _backward_into(
                    scaled, zip(leaves.values(), views, strict=True), lookups.leaves
                )
            changes = [change_of(old, buffers[name]) * count for name, old in state.buffers.items()]
            rows = lookups.gradients(of_rows)
            return Contribution(gradient, changes, loss.detach(), count, terms, rows)

        tensors = {f"model.{name}": tensor for name, tensor in swapped.items()}
        with lookups.recording(), self._pass_context.installed():
            if not tensors:
                return both_passes()
            part: Contribution = functional_call(self._holder, tensors, both_passes)
        return part


def _backward_into(
    loss: Tensor, sums: Iterable[tuple[Tensor, Tensor]], others: list[Tensor]
) -> tuple[Tensor, ...]:
    """Add each parameter's gradient to its sum as soon as it is known. Returns the `others`'."""
    parameters = []
    try:
        for parameter, total in sums:
            parameters.append(parameter)
            parameter.grad = total
        torch.autograd.backward(loss, inputs=[*parameters, *others])
    finally:
        for parameter in parameters:
            parameter.grad = None
    return tuple(torch.zeros_like(each) if each.grad is None else each.grad for each in others)


class _BothPasses(nn.Module):
    """Keeps `functional_call`'s tensors in the model for the backward pass, which may recompute."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], object]) -> object:
        return work()
