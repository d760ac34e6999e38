"""Replacements for torch's operators, in terms of `product` and of loops that Inductor fuses.

Each takes the operator's own arguments, and returns None for a case that torch does better. Which
those are follows from shapes and the processor, never from a timing.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product as combinations
from typing import Any

import torch
from torch import Tensor
from torch._inductor.inductor_prims import force_stride_order
from torch.nn import functional

from trainer.engine.kernels.product import product
from trainer.runtime.device import is_amd_with_avx512

aten = torch.ops.aten

_LONGEST_CONTEXT = 256
"""Past it, the scores would take much memory, which torch's attention never holds at once."""
_LARGE_SIDE = 512
_LARGEST_WINDOW = 9
_LONG_SUM = 4096
_STRANDS = 4


def _suits(a: Tensor, b: Tensor) -> bool:
    if a.dtype != b.dtype or not a.numel() or not b.numel():
        return False
    if a.dtype == torch.bfloat16:
        # Only torch's kernels use Intel's and Arm's matrix units.
        units = torch.cpu.get_capabilities()
        return not (units.get("amx_bf16") or units.get("bf16"))
    return a.dtype == torch.float32


def _blas_does_better(*sides: int) -> bool:
    """Whether BLAS beats our kernel: on large matrices, unless MKL wastes AMD's vector width."""
    return min(sides) >= _LARGE_SIDE and not is_amd_with_avx512()


def mm(a: Tensor, b: Tensor) -> Tensor | None:
    (*batch, rows, inner), columns = a.shape, b.shape[-1]
    if not _suits(a, b) or (a.dtype == torch.float32 and _blas_does_better(rows, inner, columns)):
        return None
    equation = "b m k, b k n -> b m n" if batch else "m k, k n -> m n"
    return product(equation, a, b, [*batch, rows, columns])


def addmm(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor | None:
    result = mm(a, b) if beta == alpha == 1 else None
    return None if result is None else result + bias


class _Windows:
    """A convolution's geometry, and the letters of its equations."""

    def __init__(
        self, weight: Tensor, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
    ) -> None:
        self.kernel = weight.shape[2:]
        sides = len(self.kernel)
        self.stride, self.padding, self.dilation = (
            _per_side(numbers, sides) for numbers in (stride, padding, dilation)
        )
        self.reach = [d * (k - 1) for d, k in zip(self.dilation, self.kernel, strict=True)]
        self.places, self.taps = " ".join("xyz"[:sides]), " ".join("ijk"[:sides])
        steps = zip(self.stride, "xyz", self.dilation, "ijk", strict=False)
        self.sliding = " ".join(f"{s}{place}+{d}{tap}" for s, place, d, tap in steps)

    def slide(self, inputs: Tensor, weight: Tensor, padding: Sequence[int]) -> Tensor:
        """Convolve, with channels last throughout. The weight is taps, inputs, outputs."""
        padded = _padded(inputs, padding)
        spans = zip(padded.shape[1:-1], self.reach, self.stride, strict=True)
        sides = [(side - reach - 1) // stride + 1 for side, reach, stride in spans]
        equation = f"n {self.sliding} c, {self.taps} c o -> n {self.places} o"
        return product(
            equation, padded, weight.contiguous(), [len(inputs), *sides, weight.shape[-1]]
        )


def _per_side(numbers: Sequence[int], sides: int) -> list[int]:
    return list(numbers) * (sides // len(numbers))


def _stored(tensor: Tensor) -> Tensor:
    """Make Inductor compute a tensor once, contiguously, and not again for each use."""
    strides = [math.prod(tensor.shape[at + 1 :]) for at in range(tensor.ndim)]
    stored: Tensor = force_stride_order(tensor, strides)
    return stored


def _padded(channels_last: Tensor, padding: Sequence[int]) -> Tensor:
    amounts = [amount for amount in reversed(padding) for _ in "<>"]
    return functional.pad(channels_last, [0, 0, *amounts]).contiguous()


def convolution(
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor | None:
    if transposed or groups > 1 or not _suits(inputs, weight):
        return None
    windows = _Windows(weight, stride, padding, dilation)
    result = windows.slide(inputs.movedim(1, -1), weight.movedim((1, 0), (-2, -1)), windows.padding)
    return (result if bias is None else result + bias).movedim(-1, 1)


def convolution_backward(
    gradient: Tensor, inputs: Tensor, weight: Tensor, *settings: Any
) -> tuple[Tensor | None, ...] | None:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    if transposed or groups > 1 or not _suits(inputs, weight):
        return None
    windows = _Windows(weight, stride, padding, dilation)
    outer = gradient.movedim(1, -1).contiguous()
    of_inputs = of_weight = of_bias = None
    if wanted[0] and max(windows.stride) == 1:
        flipped = weight.movedim((0, 1), (-2, -1)).flip(list(range(len(windows.kernel))))
        margins = [r - p for r, p in zip(windows.reach, windows.padding, strict=True)]
        of_inputs = windows.slide(outer, flipped, margins).movedim(-1, 1)
    elif wanted[0]:
        only = [True, False, False]
        of_inputs = aten.convolution_backward(gradient, inputs, weight, *settings[:-1], only)[0]
    if wanted[1]:
        padded = _padded(inputs.movedim(1, -1), windows.padding)
        equation = f"n {windows.sliding} c, n {windows.places} o -> {windows.taps} c o"
        shape = [*windows.kernel, weight.shape[1], weight.shape[0]]
        of_weight = product(equation, padded, outer, shape).movedim((-1, -2), (0, 1))
    if wanted[2]:
        # Line by line first, or each vector of channels would take a pass over the whole.
        of_bias = _stored(outer.sum(-2, dtype=torch.float32)).flatten(0, -2).sum(0)
    return of_inputs, of_weight, of_bias


def _tiles(
    inputs: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    ceil_mode: bool = False,
) -> Tensor | None:
    """Windows that lie edge to edge, as: example, row, its part, column, its part, channel."""
    high, wide = _per_side(kernel, 2)
    tiled = _per_side(stride or kernel, 2) == [high, wide] and not any(padding)
    if not tiled or max(dilation) > 1 or high * wide > _LARGEST_WINDOW or inputs.ndim != 4:
        return None
    count, channels, height, width = inputs.shape
    rounded = math.ceil if ceil_mode else math.floor
    rows, columns = rounded(height / high), rounded(width / wide)
    margins = [0, 0, 0, columns * wide - width, 0, rows * high - height]
    whole = inputs.movedim(1, -1)
    if any(margins):
        whole = functional.pad(whole, margins, value=-math.inf)
    return whole.reshape(count, rows, high, columns, wide, channels)


def _maxima(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Each tile's largest value, and the first place in it that has that."""
    places = combinations(range(tiles.shape[2]), range(tiles.shape[4]))
    largest, *others = (tiles[:, :, row, :, column] for row, column in places)
    first = torch.zeros_like(largest, dtype=torch.float32)
    for place, values in enumerate(others, start=1):
        first = torch.where(values > largest, place, first)
        largest = torch.maximum(largest, values)
    return largest, first


def max_pool(inputs: Tensor, *settings: Any) -> tuple[Tensor, Tensor] | None:
    tiles = _tiles(inputs, *settings)
    if tiles is None:
        return None
    # The backward pass does without the indices, so they are dropped unless the model reads them.
    return _maxima(tiles)[0].movedim(-1, 1), aten.max_pool2d_with_indices(inputs, *settings)[1]


def max_pool_backward(gradient: Tensor, inputs: Tensor, *settings: Any) -> Tensor | None:
    tiles = _tiles(inputs, *settings[:-1])
    if tiles is None:
        return None
    count, rows, high, columns, wide, channels = tiles.shape
    places = torch.arange(high * wide, dtype=torch.float32).view(high, 1, wide, 1)
    chosen = _stored(_maxima(tiles)[1])[:, :, None, :, None] == places
    spread = torch.where(chosen, _stored(gradient.movedim(1, -1))[:, :, None, :, None], 0)
    spread = spread.reshape(count, rows * high, columns * wide, channels)
    margins = [0, 0, 0, inputs.shape[3] - columns * wide, 0, inputs.shape[2] - rows * high]
    return (functional.pad(spread, margins) if any(margins) else spread).movedim(-1, 1)


def _scores(
    query: Tensor, key: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Tensor | None:
    count, heads, queries, _ = query.shape
    keys = key.shape[2]
    if not _suits(query, key) or key.shape[:2] != (count, heads) or keys > _LONGEST_CONTEXT:
        return None
    scores = product("b h q d, b h k d -> b h q k", query, key, [count, heads, queries, keys])
    scores = scores * scale
    if causal:
        later = torch.arange(float(keys)) > torch.arange(float(queries))[:, None]
        scores = scores.masked_fill(later, -math.inf)
    return scores if mask is None else scores + mask


def _mixed(equation: str, weights: Tensor, values: Tensor, like: Tensor) -> Tensor:
    """Mix values by attention weights, with each place's heads side by side in memory."""
    count, heads, places, width = like.shape
    shape = [count, places, heads, width]
    return product(equation, weights.to(values.dtype), values, shape).transpose(1, 2)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(query, key, is_causal, attn_mask, scale)
    if scores is None:
        return None
    # A query that may see no key gives zeros.
    top = scores.amax(-1, keepdim=True)
    top = top.masked_fill(top == -math.inf, 0)
    weights = (scores - top).exp()
    total = weights.sum(-1, keepdim=True)
    total = total.masked_fill(total == 0, 1)
    mixed = _mixed("b h q k, b h k d -> b q h d", weights * (1 / total), value, like=query)
    return mixed, (top + total.log())[..., 0]


def attention_backward(
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_total: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor] | None:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(query, key, is_causal, attn_mask, scale)
    if scores is None:
        return None
    weights = (scores - log_total[..., None]).exp()
    of_weights = product("b h q d, b h k d -> b h q k", gradient, value, scores.shape)
    mean = (gradient.float() * output.float()).sum(-1, keepdim=True)
    of_scores = weights * (of_weights - mean) * scale
    return (
        _mixed("b h q k, b h k d -> b q h d", of_scores, key, like=query),
        _mixed("b h q k, b h q d -> b k h d", of_scores, query, like=key),
        _mixed("b h q k, b h q d -> b k h d", weights, gradient, like=value),
    )


def long_sum(values: Tensor, dtype: torch.dtype | None = None) -> Tensor | None:
    """Sum a long vector in several chains, as in one each addition would wait for the last."""
    if values.ndim != 1 or len(values) < _LONG_SUM or values.dtype != torch.float32 or dtype:
        return None
    even = len(values) - len(values) % _STRANDS
    total = reduce(torch.add, values[:even].chunk(_STRANDS)).sum()
    return total + values[even:].sum() if even < len(values) else total


REWRITES: dict[Any, Callable[..., Any]] = {
    aten.sum.default: long_sum,
    aten.mm.default: mm,
    aten.bmm.default: mm,
    aten.addmm.default: addmm,
    aten.baddbmm.default: addmm,
    aten.convolution.default: convolution,
    aten.convolution_backward.default: convolution_backward,
    aten.max_pool2d_with_indices.default: max_pool,
    aten.max_pool2d_with_indices_backward.default: max_pool_backward,
    aten._scaled_dot_product_flash_attention_for_cpu.default: attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: attention_backward,
}
