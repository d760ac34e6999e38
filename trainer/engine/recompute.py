"""Activation checkpointing: drops a part's activations, and computes them again in backward."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from trainer.runtime.noise import PositionalNoise
from trainer.torch_internals import current_checkpoint

Buffers = list[tuple[nn.Module, str, Tensor]]

_own_checkpoint: ContextVar[object] = ContextVar("checkpoint", default=None)


def is_in_foreign_checkpoint() -> bool:
    """Whether the model may run this code again by itself, outside of the pass's context."""
    return current_checkpoint() not in (None, _own_checkpoint.get())


def recomputed(
    part: nn.Module, forward: Callable[..., Any], noise: PositionalNoise, /, *args: Any, **kw: Any
) -> Any:
    """Call the `forward` of `part` under activation checkpointing.

    Its second run sees the first one's noise and buffers.
    """
    from torch.utils.checkpoint import checkpoint

    noise_before, buffers_before = copy.copy(noise), _copies(_buffers(part))
    first = True

    def run(*args: Any) -> Any:
        nonlocal first
        token = _own_checkpoint.set(current_checkpoint())
        try:
            if first:
                first = False
                return forward(*args, **kw)
            with copy.copy(noise_before), _standing_in(_copies(buffers_before)):
                return forward(*args, **kw)
        finally:
            _own_checkpoint.reset(token)

    # Stopped early, an operation that fills a tensor after saving it (RReLU) would leave garbage.
    return checkpoint(run, *args, use_reentrant=False, early_stop=False)


def segments_of(stack: nn.Sequential) -> list[nn.Sequential]:
    """Cut a stack into about √n segments of √n layers, which keeps the fewest activations."""
    length = math.ceil(math.sqrt(len(stack)))
    segments: list[list[nn.Module]] = []
    for layer in stack:
        # A segment's input is kept for its second run, so it must not be overwritten.
        if not segments or (len(segments[-1]) >= length and not getattr(layer, "inplace", False)):
            segments.append([])
        segments[-1].append(layer)
    return [nn.Sequential(*layers) for layers in segments]


def _buffers(part: nn.Module) -> Buffers:
    return [
        (owner, name, buffer)
        for owner in part.modules()
        for name, buffer in owner.named_buffers(recurse=False)
    ]


def _copies(buffers: Buffers) -> Buffers:
    return [(owner, name, buffer.clone()) for owner, name, buffer in buffers]


@contextmanager
def _standing_in(buffers: Sequence[tuple[nn.Module, str, Tensor]]) -> Iterator[None]:
    """Put these buffers in their modules for a block."""
    real = [(owner, name, getattr(owner, name)) for owner, name, _ in buffers]
    try:
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer)
        yield
    finally:
        for owner, name, buffer in real:
            setattr(owner, name, buffer)
