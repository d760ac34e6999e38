"""A network from a list of layers."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from trainer.errors import refuse
from trainer.models.id_embedding import IdEmbedding
from trainer.models.planes import GroupNorm
from trainer.schema.model import layers as specs
from trainer.schema.model.sequential import SequentialSpec
from trainer.signature import Signature, TokenInputs

_KEY = "model.layers"
_LAYERS_TRACED = 6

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


def build(spec: SequentialSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if isinstance(signature.inputs, TokenInputs):
        reason = "sequential cannot read text. Use gpt, text_classifier or huggingface."
        raise refuse("model.type", reason)
    if not spec.layers:
        raise refuse(
            _KEY, "List the layers, as in [flatten, {type: linear, width: 64}, relu, linear]."
        )
    model, outputs = nn.Sequential(), signature.outputs
    shape: Shape = signature.inputs.shape
    trace = [f"input {list(shape)}"]
    for place, layer in enumerate(spec.layers):
        name = layer.name or str(place)
        if hasattr(model, name) or name.startswith("pixel_"):
            raise refuse(f"{_KEY}.{place}.name", f'"{name}" is taken. Choose another name.')
        if place and layer.type == "embedding":
            raise refuse(f"{_KEY}.{place}", "An embedding reads the data's ids. Put it first.")
        try:
            module, shape = _build_layer(layer, shape, outputs)
        except _ShapeError as error:
            called = f'{layer.type} "{layer.name}"' if layer.name else layer.type
            reason = f"{called} gets examples of shape {list(shape)}. {error}"
            raise refuse(f"{_KEY}.{place}", f"{reason}\n{_traced(trace)}") from None
        model.add_module(name, module)
        trace.append(f"{layer.type} {list(shape)}")
    if shape != (outputs,):
        raise refuse(
            f"{_KEY}.{len(spec.layers) - 1}",
            f"The last layer gives shape {list(shape)}, and the task needs [{outputs}]. End with "
            f"{'flatten and ' * (len(shape) > 1)}a linear that has no width.\n{_traced(trace)}",
        )
    if not list(model.parameters()):
        raise refuse(_KEY, "No layer has anything to learn. End with a linear.")
    return model


def _traced(trace: list[str]) -> str:
    shown = trace if len(trace) <= _LAYERS_TRACED else ["...", *trace[-_LAYERS_TRACED:]]
    return f"Shapes so far: {', '.join(shown)}"


class _ShapeError(Exception):
    """A layer does not fit the shape that reaches it. The message says what it needs."""


def _build_layer(spec: specs.AnyLayerSpec, shape: Shape, outputs: int) -> Built:
    """Make one layer for the shape that reaches it, and return it with the shape that it gives."""
    match spec:
        case specs.LinearLayerSpec():
            if len(shape) != 1:
                raise _ShapeError("It needs a vector: put flatten before it.")
            width = spec.width or outputs
            return nn.Linear(shape[0], width, spec.bias), (width,)
        case specs.ConvolutionSpec():
            return _convolution(spec, shape)
        case specs.PoolSpec():
            return _pool(spec, shape)
        case specs.GroupNormSpec():
            if shape[0] % spec.groups:
                raise _ShapeError(f"{spec.groups} groups do not divide {shape[0]} channels.")
            return GroupNorm(spec.groups, shape[0]), shape
        case specs.BatchNormSpec():
            if len(shape) > 3:
                raise _ShapeError("It needs channels, and then at most two axes.")
            kind = nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d
            return kind(shape[0], spec.eps, spec.momentum), shape
        case specs.EmbeddingLayerSpec():
            return IdEmbedding(spec.vocabulary, spec.width), (*shape, spec.width)
        case specs.DropoutSpec():
            return nn.Dropout(spec.rate), shape
        case specs.ReshapeSpec():
            shape = _reshaped(shape, spec.shape)
            return Reshape(shape), shape
        case specs.PermuteSpec():
            if sorted(spec.axes) != list(range(len(shape))):
                raise _ShapeError(f"Its axes must name each of 0 to {len(shape) - 1} once.")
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
            raise _ShapeError("With kernel: all there is one window, and no stride.")
        return PoolAll(largest=spec.type == "max_pool"), shape[:1]
    stride = spec.stride or spec.kernel
    sides = _windows(shape, spec.kernel, stride, 0)
    return _POOLS[spec.type][len(sides) - 1](spec.kernel, stride), (shape[0], *sides)


def _windows(shape: Shape, kernel: int, stride: int, padding: int) -> Shape:
    """How many windows fit along each side."""
    if len(shape) not in (2, 3):
        raise _ShapeError(
            "It needs channels × length, or channels × height × width. reshape can make those."
        )
    if min(shape[1:]) + 2 * padding < kernel:
        raise _ShapeError(f"Its kernel of {kernel} is larger than a side of {min(shape[1:])}.")
    return tuple((side + 2 * padding - kernel) // stride + 1 for side in shape[1:])


def _reshaped(shape: Shape, wanted: list[int]) -> Shape:
    size, given = math.prod(shape), math.prod(side for side in wanted if side != -1)
    sides = tuple(size // max(given, 1) if side == -1 else side for side in wanted)
    if wanted.count(-1) > 1 or math.prod(sides) != size:
        raise _ShapeError(f"{size:,} values do not make the shape {wanted}.")
    return sides


class Reshape(nn.Module):
    """Gives each example another shape."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.reshape(-1, *self.shape)


class Permute(nn.Module):
    """Reorders the axes of each example."""

    def __init__(self, axes: Sequence[int]) -> None:
        super().__init__()
        self.axes = (0, *(axis + 1 for axis in axes))

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.permute(self.axes)


class PoolAll(nn.Module):
    """Takes each channel's maximum or mean over all its places."""

    def __init__(self, largest: bool) -> None:
        super().__init__()
        self.largest = largest

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs.flatten(2).amax(2) if self.largest else inputs.flatten(2).mean(2)
