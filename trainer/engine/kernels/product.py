"""The operator behind every matrix product and convolution of ours, and its plan for product.cpp.

An equation is written as for `einsum`, with spaces between dimensions: `m k, k n -> m n`. A
dimension of an input may also be a sum, such as `2y+i` for windows that lie two apart.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("train", "DEF")
_LIBRARY.define("product(str equation, Tensor a, Tensor b, int[] shape) -> Tensor")
_LIBRARY.impl(
    "product", lambda _, a, b, shape: a.new_empty(math.prod(shape), dtype=torch.float32), "Meta"
)
PRODUCT = torch.ops.train.product.default
"""Exists only in graphs. Its result is flat, so that it can be written into the flat gradient."""


class ProductLayout(NamedTuple):
    """The shape and strides of an operand."""

    shape: Sequence[int]
    strides: Sequence[int]


def product(equation: str, a: Tensor, b: Tensor, shape: Sequence[int]) -> Tensor:
    """Multiply by an equation, to a contiguous float32 tensor.

    The letters that `a` lacks must come last in the result.
    """
    flat: Tensor = PRODUCT(equation, a, b, list(shape))
    return flat.view(list(shape))


def plan(
    equation: str,
    a: ProductLayout,
    b: ProductLayout,
    shape: Sequence[int],
    dtype: torch.dtype,
    threads: int,
) -> list[int]:
    """Turn an equation into the sizes and strides that `train_product` takes first."""
    out = ProductLayout(shape, [math.prod(shape[at + 1 :]) for at in range(len(shape))])
    sizes: dict[str, int] = {}
    strides: list[dict[str, int]] = []
    for terms, layout in zip(re.split(",|->", equation), (a, b, out), strict=True):
        strides.append({})
        for term, size, stride in zip(terms.split(), *layout, strict=True):
            if len(term) == 1:
                sizes[term] = size
            for factor, letter in re.findall(r"(\d*)([a-z])", term):
                strides[-1][letter] = int(factor or 1) * stride

    def digits(*tensors: int) -> list[list[int]]:
        """Of the letters that just these tensors have."""
        letters = [
            letter
            for letter in strides[tensors[0]]
            if all((letter in own) == (at in tensors) for at, own in enumerate(strides))
        ]
        return _merged([[sizes[x], *(own.get(x, 0) for own in strides)] for x in letters[::-1]])

    indices = [digits(2, 0, 1), digits(2, 0), digits(0, 1), digits(2, 1)]
    numbers = [number for index in indices for digit in index for number in digit]
    return [int(dtype == torch.bfloat16), threads, *map(len, indices), *numbers]


def _merged(digits: list[list[int]]) -> list[list[int]]:
    """Join each digit (a size and three strides) that goes on where the last one ends."""
    merged: list[list[int]] = []
    for size, *strides in digits:
        if merged and strides == [merged[-1][0] * stride for stride in merged[-1][1:]]:
            merged[-1][0] *= size
        elif size > 1:
            merged.append([size, *strides])
    return merged or [[1, 0, 0, 0]]
