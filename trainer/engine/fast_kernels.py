"""Swaps the operators of a training pass for faster ones that round otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional

from trainer.engine.recompute import is_in_foreign_checkpoint
from trainer.models import dense
from trainer.runtime.noise import PositionalNoise

_SWAPPED = (functional.linear, functional.dropout, functional.scaled_dot_product_attention)


class FastKernels(PositionalNoise):
    """Also sends the dense layers of any model to the faster library."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _SWAPPED and is_in_foreign_checkpoint():
            return func(*args, **(kwargs or {}))  # as its second run will, which is outside of this
        if func is functional.linear and not kwargs:
            return dense.linear(*args)
        return super().__torch_function__(func, types, args, kwargs)
