"""Causal attention over packed rows, in which no conversation sees another."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from trainer.runtime.device import is_readable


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
        groups = query.shape[1] // key.shape[1]
        # Dropout's noise goes by the row.
        if is_readable(query) and not dropout and max(self.lengths) <= (window or torch.inf):
            parts = (
                t.transpose(1, 2).flatten(0, 1).split(self.lengths) for t in (query, key, value)
            )
            mixed = [
                functional.scaled_dot_product_attention(
                    *(part[None].transpose(1, 2) for part in three),
                    is_causal=True,
                    scale=scale,
                    enable_gqa=groups > 1,
                ).transpose(1, 2)
                for three in zip(*parts, strict=True)
            ]
            return torch.cat(mixed, dim=1)[0].unflatten(0, self.positions.shape).transpose(1, 2)
        if groups > 1:  # a GPU's kernel for masks takes no groups
            key, value = (each.repeat_interleave(groups, dim=1) for each in (key, value))
        return functional.scaled_dot_product_attention(
            query, key, value, self.mask(window), dropout_p=dropout, scale=scale
        )
