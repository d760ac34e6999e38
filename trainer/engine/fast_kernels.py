"""Swaps the operators of a training pass for faster ones that round otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import functional

from trainer.models import dense
from trainer.runtime.noise import PositionalNoise


class FastKernels(PositionalNoise):
    """Also sends the dense layers of any model to the faster library."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is functional.linear and not kwargs:
            return dense.linear(*args)
        return super().__torch_function__(func, types, args, kwargs)
