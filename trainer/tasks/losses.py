"""Turns whatever `Task.losses` returns into weighted sums and counts."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.runtime.calling import Outputs, map_tensors
from trainer.signature import BY_FOLD, FOLD
from trainer.tasks.base import Batch, Task, batch_size
from trainer.tasks.folds import stand_ins, without_fold

LOSS, COUNT = "loss", "count"


class LossShapeError(ValueError):
    """A task's loss is not one number for each example."""


class OutputShapeError(ValueError):
    """A model's outputs are not what a built-in task takes."""


class ExampleLosses(NamedTuple):
    """A batch's losses, as tensors with one number for each example."""

    sums: Tensor
    counts: Tensor
    terms: dict[str, Tensor]
    """Further sums over the same counts, which are logged beside the loss."""


def example_losses(task: Task, outputs: Outputs, batch: Batch) -> ExampleLosses:
    """Compute the task's losses, each times its example's weight. It can be traced."""
    if task.data.folds and isinstance(outputs, Mapping) and BY_FOLD in outputs:
        return _bag_losses(task, outputs[BY_FOLD], batch)
    given = task.losses(map_tensors(_at_least_float32, outputs), batch)
    terms: dict[str, Tensor] = {}
    if isinstance(given, Mapping):
        terms = dict(given)
        if LOSS not in terms:
            raise LossShapeError(f"There is no entry {LOSS}, only: {', '.join(terms)}.")
        sums, counts = terms.pop(LOSS), terms.pop(COUNT, None)
    else:
        sums, counts = given if isinstance(given, tuple) else (given, None)
    size = batch_size(batch)
    sums = one_each(sums, size, "The loss").to(torch.promote_types(sums.dtype, torch.float32))
    if counts is None:
        counts = torch.ones_like(sums)
    elif (counts := one_each(counts, size, "The count")).requires_grad:
        counts = counts.detach()
    terms = {
        name: one_each(term, size, f"The entry {name}").detach().to(sums.dtype)
        for name, term in terms.items()
    }
    if (weights := batch.get(task.data.weight or "")) is None:
        return ExampleLosses(sums, counts, terms)
    weights = weights.to(sums.dtype)
    return ExampleLosses(
        sums * weights, counts * weights, {n: t * weights for n, t in terms.items()}
    )


def _bag_losses(task: Task, outputs: Outputs, batch: Batch) -> ExampleLosses:
    """Average each example's losses over the members of a bag that train on it."""
    count, folds = task.data.folds, batch[FOLD]
    if task.losses_are_independent and not isinstance(outputs, list):
        repeated = {
            name: tensor[:, None].expand(-1, count, *tensor.shape[1:]).flatten(0, 1)
            for name, tensor in batch.items()
            if name not in task.data.inputs
        }
        found = [example_losses(task, map_tensors(lambda t: t.flatten(0, 1), outputs), repeated)]
    else:
        found = [
            example_losses(task, _of_member(outputs, folds, at), without_fold(batch, at))
            for at in range(count)
        ]
    trains = folds[:, None] != torch.arange(count, device=folds.device)

    def mean(parts: list[Tensor]) -> Tensor:
        by_member = torch.stack(parts, dim=1).view(trains.shape)
        return torch.where(trains, by_member, 0).sum(dim=1) / (count - 1)

    sums = mean([each.sums for each in found])
    # The same value, with the gradient that each member would get if it were trained alone.
    sums = sums + (count - 1) * (sums - sums.detach())
    terms = {name: mean([each.terms[name] for each in found]) for name in found[0].terms}
    return ExampleLosses(sums, mean([each.counts for each in found]), terms)


def _of_member(outputs: Outputs, folds: Tensor, member: int) -> Outputs:
    """One member's outputs for the examples of `without_fold`. Those in a list are so already."""
    if isinstance(outputs, list):
        return outputs[member]
    rows = stand_ins(folds, member)
    return map_tensors(lambda tensor: tensor[:, member].index_select(0, rows), outputs)


def one_each(values: object, size: int, what: str) -> Tensor:
    """Return `values` as a vector, or raise unless they are a number for each of the examples."""
    if isinstance(values, Tensor) and values.shape in ((size,), (size, 1)):
        return values if values.ndim == 1 else values[:, 0]
    if not isinstance(values, Tensor):
        raise LossShapeError(f"{what} must be a tensor, and not a {type(values).__name__}.")
    if values.shape[:1] == (size,):
        hint = "Reduce all axes but the first."
    else:
        hint = "Do not reduce over the batch."
    raise LossShapeError(
        f"{what} must be one number for each example. For {size} examples it has shape "
        f"{list(values.shape)}. {hint}"
    )


def _at_least_float32(output: Tensor) -> Tensor:
    return output.float() if output.is_floating_point() and output.itemsize < 4 else output
