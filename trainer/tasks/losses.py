"""Turns whatever `Task.losses` returns into weighted sums and counts."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.runtime.calling import Outputs, map_tensors
from trainer.tasks.base import Batch, Task, batch_size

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
