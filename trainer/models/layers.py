"""Builds one layer of `model=sequential` for the shape that reaches it."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from trainer.models.planes import GroupNorm
from trainer.schema.model import layers as specs

Shape = tuple[int, ...]
"""Of one example."""
Built = tuple[nn.Module, Shape]

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "leaky_relu": nn.LeakyReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "sigmoid": nn.Sigmoid,
}
_POOLS = {"max_pool": (nn.MaxPool1d, nn.MaxPool2d), "avg_pool": (nn.AvgPool1d, nn.AvgPool2d)}


class ShapeError(Exception):
    """Says what the layer needs instead."""


def build_layer(spec: specs.AnyLayerSpec, shape: Shape, outputs: int) -> Built:
    """The layer, and the shape that it gives."""
    match spec:
        case specs.LinearLayerSpec():
            if len(shape) != 1:
                raise ShapeError("It needs a vector: put flatten before it.")
            width = spec.width or outputs
            return nn.Linear(shape[0], width, spec.bias), (width,)
        case specs.ConvolutionSpec():
            return _convolution(spec, shape)
        case specs.PoolSpec():
            return _pool(spec, shape)
        case specs.GroupNormSpec():
            if shape[0] % spec.groups:
                raise ShapeError(f"{spec.groups} groups do not divide {shape[0]} channels.")
            return GroupNorm(spec.groups, shape[0]), shape
        case specs.DropoutSpec():
            return nn.Dropout(spec.rate), shape
        case specs.ReshapeSpec():
            shape = _reshaped(shape, spec.shape)
            return Reshape(shape), shape
        case specs.PermuteSpec():
            if sorted(spec.axes) != list(range(len(shape))):
                raise ShapeError(f"Its axes must name each of 0 to {len(shape) - 1} once.")
            return Permute(spec.axes), tuple(shape[axis] for axis in spec.axes)
    if spec.type == "flatten":
        return nn.Flatten(), (math.prod(shape),)
    if spec.type == "layer_norm":
        return nn.LayerNorm(shape[-1]), shape
    return _ACTIVATIONS[spec.type](), shape


def _convolution(spec: specs.ConvolutionSpec, shape: Shape) -> Built:
    padding = spec.kernel // 2 if spec.padding == "same" else spec.padding
    sides = _windows(shape, spec.kernel, spec.stride, padding)
    kind = nn.Conv1d if len(sides) == 1 else nn.Conv2d
    layer = kind(shape[0], spec.channels, spec.kernel, spec.stride, padding, bias=spec.bias)
    return layer, (spec.channels, *sides)


def _pool(spec: specs.PoolSpec, shape: Shape) -> Built:
    if spec.kernel == "all":
        _windows(shape, 1, 1, 0)
        if spec.stride:
            raise ShapeError("With kernel: all there is one window, and no stride.")
        return PoolAll(largest=spec.type == "max_pool"), shape[:1]
    stride = spec.stride or spec.kernel
    sides = _windows(shape, spec.kernel, stride, 0)
    return _POOLS[spec.type][len(sides) - 1](spec.kernel, stride), (shape[0], *sides)


def _windows(shape: Shape, kernel: int, stride: int, padding: int) -> Shape:
    """How many fit along each side."""
    if len(shape) not in (2, 3):
        raise ShapeError(
            "It needs channels × length, or channels × height × width. reshape can make those."
        )
    if min(shape[1:]) + 2 * padding < kernel:
        raise ShapeError(f"Its kernel of {kernel} is larger than a side of {min(shape[1:])}.")
    return tuple((side + 2 * padding - kernel) // stride + 1 for side in shape[1:])


def _reshaped(shape: Shape, wanted: list[int]) -> Shape:
    size, given = math.prod(shape), math.prod(side for side in wanted if side != -1)
    sides = tuple(size // max(given, 1) if side == -1 else side for side in wanted)
    if wanted.count(-1) > 1 or math.prod(sides) != size:
        raise ShapeError(f"{size:,} values do not make the shape {wanted}.")
    return sides


class Reshape(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.reshape(-1, *self.shape)


class Permute(nn.Module):
    def __init__(self, axes: Sequence[int]) -> None:
        super().__init__()
        self.axes = (0, *(axis + 1 for axis in axes))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.permute(self.axes)


class PoolAll(nn.Module):
    def __init__(self, largest: bool) -> None:
        super().__init__()
        self.largest = largest

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(2).amax(2) if self.largest else inputs.flatten(2).mean(2)
