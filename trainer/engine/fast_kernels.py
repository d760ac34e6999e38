"""Swaps the operators of a training pass for faster ones that round otherwise."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from trainer.engine.recompute import is_in_foreign_checkpoint
from trainer.models import dense
from trainer.runtime.device import is_readable
from trainer.runtime.noise import PositionalNoise
from trainer.runtime.replay import is_recording
from trainer.schema.run import RunSpec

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


class ChannelsLast(FastKernels):
    """Also lays pictures out pixel by pixel, for a model that takes no view of them.

    Convolutions then need no conversion, and pooling is several times faster.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is functional.conv2d and (is_readable(args[0]) or is_recording()):
            args = args[0].to(memory_format=torch.channels_last), *args[1:]
        return super().__torch_function__(func, types, args, kwargs)


def kernels_for(spec: RunSpec) -> type[PositionalNoise]:
    """Choose the context of a run's forward passes."""
    if spec.sink.fast_kernels is not True:
        return PositionalNoise
    return ChannelsLast if spec.model.type == "sequential" else FastKernels
