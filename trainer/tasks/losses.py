"""Turns whatever `Task.losses` returns into weighted sums and counts."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.runtime.calling import Outputs, map_tensors
from trainer.tasks.base import Batch, Task

LOSS, COUNT = "loss", "count"


class LossShapeError(ValueError):
    """A task's loss is not one number for each example."""


class OutputShapeError(ValueError):
    """A model's outputs are not what a built-in task takes."""


class ExampleLosses(NamedTuple):
    """Each tensor has one number for each example."""

    sums: Tensor
    counts: Tensor
    terms: dict[str, Tensor]
    """Further sums over the same counts, which are logged beside the loss."""


def example_losses(task: Task, outputs: Outputs, batch: Batch) -> ExampleLosses:
    """The task's losses, each times its example's weight. It can be traced."""
    given = task.losses(map_tensors(_at_least_float32, outputs), batch)
    terms: dict[str, Tensor] = {}
    if isinstance(given, Mapping):
        terms = dict(given)
        if LOSS not in terms:
            raise LossShapeError(f"There is no entry {LOSS}, only: {', '.join(terms)}.")
        sums, counts = terms.pop(LOSS), terms.pop(COUNT, None)
    else:
        sums, counts = given if isinstance(given, tuple) else (given, None)
    size = len(next(iter(batch.values())))
    sums = one_each(sums, size, "The loss").to(torch.promote_types(sums.dtype, torch.float32))
    counts = torch.ones_like(sums) if counts is None else one_each(counts, size, "The count")
    terms = {n: one_each(term, size, n).detach().to(sums.dtype) for n, term in terms.items()}
    if (weights := batch.get(task.data.weight or "")) is None:
        return ExampleLosses(sums, counts, terms)
    weights = weights.to(sums.dtype)
    return ExampleLosses(
        sums * weights, counts * weights, {n: t * weights for n, t in terms.items()}
    )


def one_each(values: object, size: int, what: str) -> Tensor:
    """`values`, if they are one number for each of `size` examples."""
    if isinstance(values, Tensor) and values.shape in ((size,), (size, 1)):
        return values if values.ndim == 1 else values[:, 0]
    found = f"shape {list(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
    hint = "Take no mean over the batch." if found == "shape []" else "Reduce all other axes."
    raise LossShapeError(
        f"{what} must be one number for each example. For {size} examples it has {found}. {hint}"
    )


def _at_least_float32(output: Tensor) -> Tensor:
    return output.float() if output.is_floating_point() and output.itemsize < 4 else output
