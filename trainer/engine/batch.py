"""The one place where a batch is gathered, cut to its length, and masked."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.data.sources import Arrays, Rows, Source
from trainer.engine.order import PADDING, Integers
from trainer.runtime.calling import Outputs
from trainer.runtime.device import is_readable
from trainer.signature import Field
from trainer.tasks.base import Batch, Task
from trainer.tasks.losses import example_losses


class MicroBatch(NamedTuple):
    """The examples of one forward pass in training."""

    fields: Batch
    keys: Tensor
    """Each example's seed for noise, or `PADDING` for one that only fills the pass up."""


class LossSums(NamedTuple):
    """Sums over the real examples of a pass."""

    loss: Tensor
    counted: Tensor
    terms: list[Tensor]
    """In the order of `Task.logged_terms`."""


def gather(
    tables: Batch, rows: Tensor, fields: Mapping[str, Field], length: int | None
) -> dict[str, Tensor]:
    """Take rows of tables that are on the device. It can be traced."""
    return _cut({name: t.index_select(0, rows) for name, t in tables.items()}, fields, length)


def load(source: Source, rows: Rows, device: torch.device | str) -> dict[str, Tensor]:
    """Read examples as evaluation sees them, cut to the longest."""
    return to_device(source.take(rows), source.fields, source.bucket_of(rows), device)


def load_pass(
    source: Source, rows: Integers, keys: Integers, length: int | None, device: torch.device
) -> MicroBatch:
    """Read the examples of a training pass, outside the sink."""
    fields = to_device(source.take(rows, keys), source.fields, length, device)
    return MicroBatch(fields, torch.tensor(keys, device=device))


def to_device(
    arrays: Arrays, fields: Mapping[str, Field], length: int | None, device: torch.device | str
) -> dict[str, Tensor]:
    """Copy arrays to the device, and cut the padded fields to `length`."""
    return _cut({n: torch.tensor(a, device=device) for n, a in arrays.items()}, fields, length)


def spread_rows(examples: int, count: int) -> Integers:
    """Choose at most `count` rows, evenly spaced so that a sorted file is covered too."""
    count = min(count, examples)
    return np.arange(count) * examples // count


def unpadded(batch: MicroBatch) -> MicroBatch:
    """Drop the padding of a pass, for a loss that is a mean. It cannot be traced."""
    real = int((batch.keys != PADDING).sum())  # a host sync
    if real in (0, len(batch.keys)):
        return batch
    # Batch normalization needs two examples. The copy of a lone one changes no mean.
    rows = torch.arange(max(real, 2), device=batch.keys.device)
    return MicroBatch({n: t[rows % real] for n, t in batch.fields.items()}, batch.keys[rows])


def sum_losses(task: Task, outputs: Outputs, batch: MicroBatch) -> LossSums:
    """Add up the task's losses, leaving out the padding. It can be traced."""
    losses, counts, named = example_losses(task, outputs, batch.fields)
    terms = [named[name] for name in task.logged_terms]
    if not is_readable(batch.keys) or PADDING in batch.keys.numpy():
        real = batch.keys != PADDING
        losses, counts = torch.where(real, losses, 0), counts * real
        terms = [torch.where(real, term, 0) for term in terms]
    return LossSums(_total(losses), _total(counts), [_total(term) for term in terms])


def _total(values: Tensor) -> Tensor:
    total = values.sum()
    return total if total.dtype is torch.float32 else total.float()


def _cut(
    tensors: dict[str, Tensor], fields: Mapping[str, Field], length: int | None
) -> dict[str, Tensor]:
    if length is None:
        return tensors
    return {
        name: t[:, : fields[name].length_in(length)] if fields[name].padded else t
        for name, t in tensors.items()
    }
