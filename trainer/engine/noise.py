"""Dropout that depends on an example's position alone, and on no generator's state."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LOW_32 = 2**32 - 1


class PositionalDropout(TorchFunctionMode):
    """Within it, a model's dropout draws its masks from a key per example.

    So the masks are the same eagerly and compiled, after a resume, and however a batch is
    divided among workers and micro-batches.
    """

    def __init__(self, keys: Tensor) -> None:
        super().__init__()
        self._keys = keys
        self._drawn = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.dropout:
            func = self._dropout
        return func(*args, **(kwargs or {}))

    def _dropout(
        self, values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return values
        width = values.numel() // len(self._keys)
        counters = torch.arange(self._drawn, self._drawn + width, device=values.device)
        self._drawn += width
        kept = _mix(self._keys[:, None] + counters * 0x61C88647) >= int(p * 2**32)
        return values * kept.view(values.shape) * (1 / (1 - p))


def _mix(bits: Tensor) -> Tensor:
    # A 32-bit hash in 64-bit integers, with multipliers under 2^31: nothing overflows.
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * 0x21F0AAAD) & _LOW_32
    return ((bits ^ (bits >> 15)) * 0x735A2D97) & _LOW_32
