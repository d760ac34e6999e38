"""The loss of a task that compares examples, taken over the whole batch as in gradient caching.

The outputs of all passes and ranks are gathered, and every rank takes the same loss of them and its
gradient with respect to them. Each pass then sends its own rows of that back through the model. So
with several passes the model runs twice on each, with the same noise, and with one it runs once.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.distributed.group import Group
from trainer.engine.batch import LossSums, MicroBatch
from trainer.engine.order import PADDING
from trainer.runtime.calling import Outputs, map_tensors, tensors_in
from trainer.tasks.base import Task
from trainer.tasks.losses import LossShapeError, example_losses

Pass = tuple[Outputs, MicroBatch]


class _Share(NamedTuple):
    """One pass's part of the whole batch's loss."""

    sums: LossSums
    gradients: list[Tensor]
    """Of the whole loss, for each of the pass's floating outputs, with a row for each example."""


class WholeBatch:
    """Gives each pass of a step a loss whose gradient is its part of the whole batch's."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._group = Group()
        self._shares: deque[_Share] = deque()

    def begin(self, group: Group, passes: Sequence[Pass]) -> None:
        """Start a step, given this rank's `passes` as run ahead. A lone pass need not be.

        It is a collective, or with no `passes` the next call of `sum_losses` is one.
        """
        self._group, self._shares = group, deque()
        if passes:
            self._shares.extend(self._divide(passes))

    def sum_losses(self, outputs: Outputs, batch: MicroBatch) -> LossSums:
        """Add up the losses of the step's next pass."""
        sums, gradients = (self._shares or deque(self._divide([(outputs, batch)]))).popleft()
        floating = [output for output in tensors_in(outputs) if output.is_floating_point()]
        pairs = zip(floating, gradients, strict=True)
        linear = torch.stack([(t.float().flatten() * g.flatten()).sum() for t, g in pairs]).sum()
        return sums._replace(loss=sums.loss + (linear - linear.detach()))

    def _divide(self, passes: Sequence[Pass]) -> list[_Share]:
        example, (fields, keys) = passes[0]
        by_pass = [
            [batch.keys, *batch.fields.values(), *by_example(outputs, len(keys))]
            for outputs, batch in passes
        ]
        own = [torch.cat(parts).detach() for parts in zip(*by_pass, strict=True)]
        all_keys, *gathered = _gather(self._group, own)
        # Padding repeats real examples, so the task must not see it.
        real = (all_keys != PADDING).nonzero()[:, 0]
        whole = [tensor[real] for tensor in gathered]
        batch, outputs = dict(zip(fields, whole, strict=False)), whole[len(fields) :]
        outputs = [t.float().requires_grad_() if t.is_floating_point() else t for t in outputs]
        leaves, flat = [t for t in outputs if t.requires_grad], (t.flatten(0, 1) for t in outputs)
        sums, counts, terms = example_losses(
            self._task, map_tensors(lambda _: next(flat), example), batch
        )
        if sums.requires_grad:
            gradients = torch.autograd.grad(sums.sum(), leaves, materialize_grads=True)
        else:  # a task's plain zeros for a batch with nothing to compare
            gradients = tuple(map(torch.zeros_like, leaves))
        sums, gradients = _kept_to_faulty_examples(sums.detach(), gradients, leaves)
        first = self._group.rank * len(own[0])

        def of_passes(rows: Tensor) -> Tensor:
            slots = rows.new_zeros(len(all_keys), *rows.shape[1:])
            slots[real] = rows
            return slots[first : first + len(own[0])].view(len(passes), len(keys), *rows.shape[1:])

        columns = sums, counts, *(terms[name] for name in self._task.logged_terms)
        totals = torch.stack([of_passes(column.float()).sum(dim=1) for column in columns], dim=1)
        cut = [of_passes(gradient) for gradient in gradients]
        return [
            _Share(LossSums(loss, count, logged), [gradient[at] for gradient in cut])
            for at, (loss, count, *logged) in enumerate(totals)
        ]


def by_example(outputs: Outputs, examples: int) -> list[Tensor]:
    """Give each output an axis of examples, and after it one of an example's rows."""
    tensors = tensors_in(outputs)
    for tensor in tensors:
        if not tensor.ndim or len(tensor) % examples:
            raise LossShapeError(
                "To compare examples, each output must have the same number of rows for each. "
                f"For {examples} examples one has shape {list(tensor.shape)}."
            )
    return [tensor.unflatten(0, (examples, -1)) for tensor in tensors]


def _gather(group: Group, tensors: list[Tensor]) -> list[Tensor]:
    """Join each tensor along its first axis over the ranks, in one collective of their bytes."""
    if group.size == 1:
        return tensors
    parts = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    everyone = group.gather(torch.cat(parts)).split([len(part) for part in parts], dim=1)
    return [
        part.contiguous().view(tensor.dtype).view(-1, *tensor.shape[1:])
        for part, tensor in zip(everyone, tensors, strict=True)
    ]


def _kept_to_faulty_examples(
    sums: Tensor, gradients: tuple[Tensor, ...], outputs: list[Tensor]
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Keep a loss that is not finite to the examples whose outputs are not, to show their rank."""
    if sums.isfinite().all():
        return sums, gradients
    sound = torch.stack([output.isfinite().flatten(1).all(dim=1) for output in outputs]).all(dim=0)
    if sound.all():
        return sums, gradients
    return torch.where(sound, 0, torch.nan), tuple(map(torch.zeros_like, gradients))
