"""The arithmetic on single numbers that an update needs, as tensors or as plain numbers.

A traced step, or one on a GPU, cannot branch, so it selects. An eager step on the CPU can, and
plain numbers spare it dozens of small operators. Both round as float32, and so give the same bits.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.runtime.calling import map_tensors, tensors_in
from trainer.runtime.device import is_readable

Scalar = Any
"""A tensor of no dimensions, or a numpy scalar. Both have the arithmetic and bitwise operators."""
_Tree = TypeVar("_Tree")


class Scalars:
    """Works on single numbers as tensors, so it can be traced and never waits for a GPU."""

    def read(self, tensor: Tensor) -> Scalar:
        return tensor

    def write(self, tensor: Tensor, value: Scalar) -> None:
        tensor.copy_(value)

    def where(self, condition: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        return torch.where(condition, yes, no)

    def isfinite(self, value: Scalar) -> Scalar:
        return value.isfinite()

    def add(self, cursor: Tensor, value: Scalar) -> None:
        cursor.add_(value)

    def spliced_row(self, table: Tensor, first: Tensor, second: Tensor, columns: int) -> Tensor:
        """The first `columns` of the row at one cursor, and then the rest of that at another."""
        return torch.cat([row_at(table, first)[:columns], row_at(table, second)[columns:]])

    def materialize(
        self, verdict: Scalar, updates: Scalar, scale: Tensor, numbers: Tensor
    ) -> tuple[Scalar, Scalar, Tensor, Sequence[Tensor]]:
        """Return the arguments, with `numbers` unbound.

        They pass through one vector, so that the compiler computes them once, not for each weight.
        """
        stacked = torch.stack([verdict, updates.float(), scale])
        verdict, updates, scale, *each = torch.cat([stacked, numbers]).unbind()
        return verdict, updates > 0, scale, each

    def change_if(self, condition: Scalar, tensors: _Tree, change: Callable[[_Tree], None]) -> None:
        """Let `change` work on `tensors` in place, if the condition holds."""
        copies = map_tensors(torch.clone, tensors)
        change(copies)
        for tensor, new in zip(tensors_in(tensors), tensors_in(copies), strict=True):
            if tensor.numel():
                tensor.copy_(torch.where(condition, new, tensor))

    def call_if(self, condition: Scalar, kernel: Callable[[Tensor | None], None]) -> None:
        """Run a kernel if the condition holds. It does nothing when it is given a tensor of 1."""
        kernel((~condition).float())

    def append(self, table: Tensor, cursor: Tensor, row: Sequence[Scalar]) -> None:
        """Write a row at the cursor, and advance that."""
        table.index_put_((cursor,), torch.stack(list(row))[None])
        cursor.add_(1)


class _HostScalars(Scalars):
    """Works on single numbers as numpy scalars."""

    def read(self, tensor: Tensor) -> Scalar:
        value = tensor.item()
        return np.bool_(value) if isinstance(value, bool) else np.float32(value)

    def write(self, tensor: Tensor, value: Scalar) -> None:
        tensor.numpy()[()] = value

    def where(self, condition: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        return np.float32(yes if condition else no)

    def isfinite(self, value: Scalar) -> Scalar:
        return np.bool_(math.isfinite(value))

    def add(self, cursor: Tensor, value: Scalar) -> None:
        cursor.numpy()[0] += value

    def spliced_row(self, table: Tensor, first: Tensor, second: Tensor, columns: int) -> Tensor:
        at = int(first)
        return (
            table[at] if at == int(second) else super().spliced_row(table, first, second, columns)
        )

    def materialize(
        self, verdict: Scalar, updates: Scalar, scale: Tensor, numbers: Tensor
    ) -> tuple[Scalar, Scalar, Tensor, Sequence[Tensor]]:
        return verdict, updates, scale, numbers.unbind()

    def change_if(self, condition: Scalar, tensors: _Tree, change: Callable[[_Tree], None]) -> None:
        if condition:
            change(tensors)

    def call_if(self, condition: Scalar, kernel: Callable[[Tensor | None], None]) -> None:
        if condition:
            kernel(None)

    def append(self, table: Tensor, cursor: Tensor, row: Sequence[Scalar]) -> None:
        at = cursor.numpy()
        table.numpy()[at[0]] = row
        at[0] += 1


_AS_TENSORS, _ON_HOST = Scalars(), _HostScalars()


def scalars_for(tensor: Tensor) -> Scalars:
    """Plain numbers if `tensor` can be read at no cost, or else tensors."""
    return _ON_HOST if is_readable(tensor) else _AS_TENSORS


def row_at(table: Tensor, cursor: Tensor) -> Tensor:
    """The row of `table` that a cursor of one element points at. It can be traced."""
    return table[int(cursor)] if is_readable(cursor) else table.index_select(0, cursor)[0]
