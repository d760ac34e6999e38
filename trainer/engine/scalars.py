"""The arithmetic on single numbers that an update needs, as tensors or as plain numbers.

A traced step, or one on a GPU, cannot branch, so it selects. An eager step on the CPU can, and
plain numbers spare it dozens of small operators. Both round as float32, and so give the same bits.
"""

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
    """Single numbers as tensors."""

    def read(self, tensor: Tensor) -> Scalar:
        return tensor

    def write(self, tensor: Tensor, value: Scalar) -> None:
        tensor.copy_(value)

    def where(self, condition: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        return torch.where(condition, yes, no)

    def isfinite(self, value: Scalar) -> Scalar:
        return value.isfinite()

    def once(
        self, verdict: Scalar, scale: Tensor, numbers: Tensor
    ) -> tuple[Scalar, Tensor, Sequence[Tensor]]:
        """Stack them, so that the compiler works them out once and not for each weight."""
        verdict, scale, *each = torch.cat([torch.stack([verdict, scale]), numbers]).unbind()
        return verdict, scale, each

    def change_if(self, condition: Scalar, tensors: _Tree, change: Callable[[_Tree], None]) -> None:
        """Let `change` work on `tensors` in place, if the condition holds."""
        copies = map_tensors(torch.clone, tensors)
        change(copies)
        for tensor, new in zip(tensors_in(tensors), tensors_in(copies), strict=True):
            tensor.copy_(torch.where(condition, new, tensor))

    def append(self, table: Tensor, cursor: Tensor, row: Sequence[Scalar]) -> None:
        """Write a row at the cursor, and advance that."""
        table.index_put_((cursor,), torch.stack(list(row))[None])
        cursor.add_(1)


class _HostScalars(Scalars):
    """Single numbers as numpy scalars."""

    def read(self, tensor: Tensor) -> Scalar:
        return tensor.numpy()[()]

    def write(self, tensor: Tensor, value: Scalar) -> None:
        tensor.numpy()[()] = value

    def where(self, condition: Scalar, yes: Scalar, no: Scalar) -> Scalar:
        return np.float32(yes if condition else no)

    def isfinite(self, value: Scalar) -> Scalar:
        return np.isfinite(value)

    def once(
        self, verdict: Scalar, scale: Tensor, numbers: Tensor
    ) -> tuple[Scalar, Tensor, Sequence[Tensor]]:
        return verdict, scale, numbers.unbind()

    def change_if(self, condition: Scalar, tensors: _Tree, change: Callable[[_Tree], None]) -> None:
        if condition:
            change(tensors)

    def append(self, table: Tensor, cursor: Tensor, row: Sequence[Scalar]) -> None:
        at = cursor.numpy()
        table.numpy()[at[0]] = row
        at += 1


_AS_TENSORS, _ON_HOST = Scalars(), _HostScalars()


def scalars_for(tensor: Tensor) -> Scalars:
    return _ON_HOST if is_readable(tensor) else _AS_TENSORS
