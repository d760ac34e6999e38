"""The product kernel, called on real tensors. In a run only compiled code calls it."""

import ctypes
import math

import torch

from trainer.engine.kernels.product import ProductLayout, plan

_GUARD = 64
_UNTOUCHED = -12345.0


def product_by(library, threads=1):
    def product(equation, a, b, shape):
        layouts = (ProductLayout(tensor.shape, tensor.stride()) for tensor in (a, b))
        numbers = torch.tensor(plan(equation, *layouts, shape, a.dtype, threads))
        room = torch.full([math.prod(shape) + 2 * _GUARD], _UNTOUCHED)
        result = room[_GUARD:-_GUARD]
        library.train_product(*(ctypes.c_void_p(t.data_ptr()) for t in (numbers, a, b, result)))
        assert (room[:_GUARD] == _UNTOUCHED).all() and (room[-_GUARD:] == _UNTOUCHED).all()
        return result.clone()

    return product


def scattered(random, *shape, dtype=torch.float32):
    """Normal numbers, with the axes in any order in memory, at any alignment, among NaNs."""
    order = random.sample(range(len(shape)), len(shape))
    steps = [random.choice([1, 1, 1, 2]) for _ in shape]
    starts = [random.choice([0, 0, 1, 3]) for _ in shape]
    sizes = [
        start + shape[axis] * step for axis, start, step in zip(order, starts, steps, strict=True)
    ]
    room = torch.full(sizes, math.nan, dtype=dtype)
    part = room[tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))]
    part = part.permute([order.index(axis) for axis in range(len(shape))])
    generator = torch.Generator().manual_seed(random.getrandbits(32))
    return part.copy_(torch.randn(shape, generator=generator))
