"""The layers of `model=sequential`."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from trainer.errors import did_you_mean
from trainer.schema.base import Count, Natural, Spec, Whole

Size = Annotated[Count, Field(le=2**20)]
Window = Annotated[Count, Field(le=1024)]


class BaseLayerSpec(Spec):
    name: Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$")] | None = None
    """The start of its parameters' names. By default its place in the list, from 0."""


class LinearLayerSpec(BaseLayerSpec):
    """A dense layer, on a vector."""

    type: Literal["linear"] = "linear"

    width: Size | None = None
    """Its outputs. By default, as many as the task needs."""

    bias: bool = True
    """Add a learnt offset."""


class ConvolutionSpec(BaseLayerSpec):
    """A convolution, on channels × length or channels × height × width."""

    type: Literal["conv"] = "conv"

    channels: Size
    """Of its output."""

    kernel: Window = 3
    """The window's side."""

    stride: Window = 1
    """The step between windows."""

    padding: Annotated[Natural, Field(le=1024)] | Literal["same"] = "same"
    """Zeros on each side. `same` is half the kernel, rounded down."""

    bias: bool = True
    """Add a learnt offset."""


class PoolSpec(BaseLayerSpec):
    """The largest or the mean value of each window, per channel."""

    type: Literal["max_pool", "avg_pool"]

    kernel: Window | Literal["all"] = 2
    """The window's side. `all` leaves a vector with one number a channel."""

    stride: Window | None = None
    """The step between windows. By default the kernel."""


class GroupNormSpec(BaseLayerSpec):
    """Normalizes each example within groups of channels."""

    type: Literal["group_norm"] = "group_norm"

    groups: Size = 4
    """It must divide the channels."""


class BatchNormSpec(BaseLayerSpec):
    """Normalizes each channel over a pass's examples, and in evaluation by running statistics."""

    type: Literal["batch_norm"] = "batch_norm"

    momentum: float = Field(default=0.1, gt=0, le=1)
    """The weight of each step in the running statistics: 1 minus MindSpore's `momentum`."""

    eps: float = Field(default=1e-5, gt=0)
    """Added to the variance."""


class EmbeddingLayerSpec(BaseLayerSpec):
    """A learnt vector for each id of an array, along a new last axis. It must come first."""

    type: Literal["embedding"] = "embedding"

    vocabulary: Annotated[Count, Field(le=2**24)]
    """The number of ids, which go from 0."""

    width: Size
    """Of each vector."""


class DropoutSpec(BaseLayerSpec):
    """Zeroes values in training."""

    type: Literal["dropout"] = "dropout"

    rate: float = Field(default=0.5, ge=0, lt=1)
    """The share that is zeroed."""


class ReshapeSpec(BaseLayerSpec):
    """The same values in another shape."""

    type: Literal["reshape"] = "reshape"

    shape: list[Annotated[Whole, Field(ge=-1, le=2**31)]] = Field(min_length=1, max_length=4)
    """Of one example. One size may be -1, for what is left."""


class PermuteSpec(BaseLayerSpec):
    """The axes in another order."""

    type: Literal["permute"] = "permute"

    axes: list[Natural] = Field(min_length=2, max_length=4)
    """Of one example, from 0. `[2, 0, 1]` brings the channels from last to first."""


class PlainLayerSpec(BaseLayerSpec):
    """A layer with no settings. `layer_norm` normalizes along the last axis."""

    type: Literal["flatten", "layer_norm", "relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid"]


AnyLayerSpec = (
    LinearLayerSpec
    | ConvolutionSpec
    | PoolSpec
    | GroupNormSpec
    | BatchNormSpec
    | EmbeddingLayerSpec
    | DropoutSpec
    | ReshapeSpec
    | PermuteSpec
    | PlainLayerSpec
)
_TYPES = [
    name
    for node in get_args(AnyLayerSpec)
    for name in get_args(node.model_fields["type"].annotation)
]


def _spelled_out(layer: Any) -> Any:
    """`relu` is short for `{type: relu}`."""
    if isinstance(layer, str):
        if layer not in _TYPES:
            hint = did_you_mean(layer, _TYPES)
            raise ValueError(f"There is no such layer.{hint} There are: {', '.join(_TYPES)}.")
        return {"type": layer}
    return {"type": "linear", **layer} if isinstance(layer, dict) else layer


LayerSpec = Annotated[AnyLayerSpec, Field(discriminator="type"), BeforeValidator(_spelled_out)]
