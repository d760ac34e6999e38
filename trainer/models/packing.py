"""Causal attention over packed rows, in which no conversation sees another."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.runtime.device import is_readable
from trainer.torch_internals import cpu_flash_attention, cpu_flash_backward


class Packing:
    """The conversations of a batch, from `positions` that start again at 0 for each."""

    def __init__(self, positions: Tensor) -> None:
        self.positions = positions
        self._masks: dict[int | None, Tensor] = {}

    @cached_property
    def lengths(self) -> list[int]:
        """Of each conversation, row after row."""
        starts = (self.positions.flatten() == 0).nonzero()[:, 0]
        return starts.diff(append=starts.new_tensor([self.positions.numel()])).tolist()

    def mask(self, window: int | None = None) -> Tensor:
        """Which keys each query sees, as `[rows, 1, T, T]`: at most the last `window`."""
        if window not in self._masks:
            places = torch.arange(self.positions.shape[1], device=self.positions.device)
            behind = places[:, None] - places
            reach = self.positions if window is None else self.positions.clamp(max=window - 1)
            self._masks[window] = (behind >= 0) & (behind <= reach[:, None, :, None])
        return self._masks[window]

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        dropout: float = 0.0,
        scale: float | None = None,
        window: int | None = None,
    ) -> Tensor:
        """Attend within each conversation. All are `[rows, heads, T, width]`; keys may be grouped.

        An eager pass on a CPU computes each conversation alone, which skips what a mask would hide.
        """
        # Dropout's noise goes by the row.
        alone = is_readable(query) and not dropout and query.shape[-1] == value.shape[-1]
        if alone and (window is None or max(self.lengths) <= window):
            low = torch.is_autocast_enabled("cpu")
            dtype = torch.get_autocast_dtype("cpu") if low else query.dtype
            three = (each.to(dtype).transpose(1, 2) for each in (query, key, value))
            mixed: Tensor = _EachAlone.apply(*three, self.lengths, scale)  # type: ignore[no-untyped-call]
            return mixed.transpose(1, 2)
        if (groups := query.shape[1] // key.shape[1]) > 1:  # a GPU's kernel for masks takes none
            key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
        return functional.scaled_dot_product_attention(
            query, key, value, self.mask(window), dropout_p=dropout, scale=scale
        )


class _EachAlone(torch.autograd.Function):
    """The CPU's flash attention on each conversation of `[rows, T, heads, width]`.

    Separate calls would each keep their output for the backward pass, beside the joined one.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: list[int], scale: float | None
    ) -> Tensor:
        three = [each.contiguous() for each in (query, key, value)]
        mixed, normalizers = torch.empty_like(three[0]), []
        for *parts, output in _conversations([*three, mixed], lengths):
            found, normalizer = cpu_flash_attention(*parts, 0.0, True, scale=scale)
            output.copy_(found)
            normalizers.append(normalizer)
        ctx.lengths, ctx.scale = lengths, scale
        ctx.save_for_backward(*three, mixed, *normalizers)
        return mixed

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mixed, *normalizers = ctx.saved_tensors
        gradients = [torch.empty_like(each) for each in (query, key, value)]
        given = _conversations([of_outputs[0].contiguous(), query, key, value, mixed], ctx.lengths)
        wanted = _conversations(gradients, ctx.lengths)
        for parts, normalizer, outputs in zip(given, normalizers, wanted, strict=True):
            found = cpu_flash_backward(*parts, normalizer, 0.0, True, scale=ctx.scale)
            for output, gradient in zip(outputs, found, strict=True):
                output.copy_(gradient)
        return *gradients, None, None


def _conversations(tensors: list[Tensor], lengths: list[int]) -> Iterator[tuple[Tensor, ...]]:
    """Yield each conversation's views of the tensors, as `[1, heads, length, width]`."""
    joined = (tensor.flatten(0, 1).transpose(0, 1)[None] for tensor in tensors)
    return zip(*(tensor.split_with_sizes(lengths, dim=2) for tensor in joined), strict=True)
