"""Randomness that depends on an example's position alone, and on no generator's state."""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.runtime.device import is_eager_on_gpu, is_readable
from trainer.runtime.replay import as_one_operator, is_recording

_STRIDE = 0x61C88647
_FACTORS = (0x21F0AAAD, 0x735A2D97)
_LOW_32 = 2**32 - 1
_DRAWS_IN_CACHE = 2**16
_active: ContextVar["PositionalNoise"] = ContextVar("noise")


def random_integers(count: int, below: int) -> Tensor:
    """Draw `count` integers in [0, `below`) for each example of the current training step."""
    return (_active.get().draw(count) * below) >> 32


class PositionalNoise(TorchFunctionMode):
    """A context in which dropout and `random_integers` draw from a key for each example.

    So they draw the same eagerly and compiled, after a resume, and however a batch is divided among
    workers and micro-batches.
    """

    fuses_attention_on_gpus = True
    """Whether an eager pass there leaves attention's dropout to the generator, which is seeded for
    each pass. The scores and their hashes would otherwise take gigabytes."""

    def __init__(self, keys: Tensor) -> None:
        super().__init__()
        self._keys = keys
        self._drawn = 0

    def __enter__(self) -> Self:
        self._token = _active.set(self)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _active.reset(self._token)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout:
            func = self._dropout
        elif func is functional.scaled_dot_product_attention and _attention_dropout(
            *args, **kwargs
        ):
            fused = self.fuses_attention_on_gpus and is_eager_on_gpu(self._keys)
            func = func if fused else self._attention
        return func(*args, **kwargs)

    def draw(self, count: int) -> Tensor:
        """Draw `count` fresh numbers of 32 bits for each example."""
        counters = torch.arange(self._drawn, self._drawn + count, device=self._keys.device)
        self._drawn += count
        if not counters.is_cpu:
            # Adds 0, so that the product below is not taken for an index, which may get 32 bits.
            counters = counters + ((self._keys[:, None] + 1) >> 40)
        return _mix(self._keys[:, None] + counters * _STRIDE)

    def _kept(self, count: int, least: int, gain: float | None) -> Tensor:
        first, self._drawn = self._drawn, self._drawn + count
        return as_one_operator(_kept_on_host, self._keys, first, count, least, gain)

    def _dropout(
        self, values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
    ) -> Tensor:
        if not training or p == 0:
            return values
        size, least, gain = values.numel(), int(p * 2**32), 1 / (1 - p) if p < 1 else 0
        count = -(-size // len(self._keys))
        if not (is_readable(self._keys) or is_recording()):
            return values * (self.draw(count).reshape(-1)[:size].view(values.shape) >= least) * gain
        single = values.dtype == torch.float32
        kept = self._kept(count, least, gain if single else None).reshape(-1)[:size]
        kept = kept.view(values.shape)
        return values * kept if single else values * kept * gain

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Compute attention step by step, as the fused kernel takes dropout from the generator."""
        if enable_gqa:
            repeats = query.shape[-3] // key.shape[-3]
            key, value = (tensor.repeat_interleave(repeats, -3) for tensor in (key, value))
        scale = 1 / math.sqrt(query.shape[-1]) if scale is None else scale
        scores = query @ key.transpose(-2, -1) * scale
        if is_causal:
            attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            scores = scores.masked_fill(~attn_mask, torch.finfo(scores.dtype).min)
        elif attn_mask is not None:
            scores = scores + attn_mask
        return self._dropout(scores.softmax(-1), dropout_p) @ value


def _kept_on_host(keys: Tensor, first: int, count: int, least: int, gain: float | None) -> Tensor:
    """Which of each example's draws are at least `least`: as truths, or as `gain` and 0.

    It draws what `draw` does, several times faster: numpy has unsigned integers that wrap.
    """
    seeds = keys.numpy().astype(np.uint32)[:, None]
    steps = (np.arange(count, dtype=np.uint32) + (first & _LOW_32)) * _STRIDE
    kept = np.empty((len(seeds), count), bool if gain is None else np.float32)
    rows = max(1, _DRAWS_IN_CACHE // max(count, 1))
    for start in range(0, len(seeds), rows):
        bits = seeds[start : start + rows] + steps
        for shift, factor in zip((16, 15), _FACTORS, strict=True):
            bits ^= bits >> shift
            bits *= factor
        kept[start : start + rows] = bits >= least
    if gain is not None:
        kept *= gain
    return torch.from_numpy(kept)


def _attention_dropout(*args: Any, dropout_p: float = 0.0, **_: Any) -> float:
    return float(args[4]) if len(args) > 4 else dropout_p


def _mix(bits: Tensor) -> Tensor:
    # A 32-bit hash in 64-bit integers, with multipliers under 2^31: nothing overflows.
    bits = bits & _LOW_32
    bits = ((bits ^ (bits >> 16)) * _FACTORS[0]) & _LOW_32
    return ((bits ^ (bits >> 15)) * _FACTORS[1]) & _LOW_32
