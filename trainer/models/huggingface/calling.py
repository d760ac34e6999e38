"""Makes a transformers model a function from one tensor to another."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.errors import refuse
from trainer.models.huggingface.architecture import KEY
from trainer.models.huggingface.processor import channels_of
from trainer.signature import ImageInputs, Signature, TokenInputs
from trainer.torch_internals import grouped_mm

Arguments = Callable[[Any, Tensor], dict[str, Tensor]]


def make_plain(model: Any, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    """Give a classifier a `forward` from one tensor to its logits."""
    if isinstance(inputs := signature.inputs, ImageInputs):
        arguments = _image_arguments(model, inputs, blueprint)
    else:
        arguments = _text_arguments(cast(TokenInputs, inputs))

    def forward(self: Any, batch: Tensor) -> Tensor:
        return call_network(self, arguments(self, batch), batch.is_meta)

    return with_members(model, forward=forward)


def with_members(model: Any, **members: Any) -> nn.Module:
    """Swap a model's class for a subclass, as a wrapper would put a prefix on every name.

    `network` is then transformers' own class.
    """
    network = type(model)
    members |= {"__module__": network.__module__, "network": network}
    model.__class__ = type(network.__name__, (network,), members)
    return cast(nn.Module, model)


def call_network(model: Any, arguments: dict[str, Any], is_meta: bool) -> Tensor:
    """Call transformers' own `forward`, and return the logits."""
    with WithoutValues() if is_meta else nullcontext():
        return cast(Tensor, model.network.forward(model, **arguments, return_dict=True).logits)


class WithoutValues(TorchFunctionMode):
    """Lets transformers run on the meta device, for the shapes of what it computes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__ and args[0].is_meta:
            return False  # it asks whether a mask can be left out
        if func is grouped_mm:  # of experts; its rule for shapes takes only bfloat16
            return func(*(each.bfloat16() for each in args), **kwargs).to(args[0].dtype)
        return func(*args, **kwargs or {})


def _text_arguments(inputs: TokenInputs) -> Arguments:
    def arguments(_: Any, tokens: Tensor) -> dict[str, Tensor]:
        real = torch.ones_like(tokens, dtype=torch.bool)
        if inputs.padding is not None:
            # An empty text must still have something to attend to.
            first = torch.arange(tokens.shape[1], device=tokens.device) == 0
            real = (tokens != inputs.padding) | first
        return {"input_ids": tokens.long(), "attention_mask": real.long()}

    return arguments


def size_taken(config: Any, inputs: ImageInputs, blueprint: dict[str, Any]) -> tuple[int, ...]:
    """The height and width at which the network runs."""
    size = blueprint.get("pictures", {}).get("size") or getattr(config, "image_size", None)
    return (size, size) if isinstance(size, int) else tuple(size or inputs.shape[1:])


def _image_arguments(model: Any, inputs: ImageInputs, blueprint: dict[str, Any]) -> Arguments:
    """Resize images, and rescale them from the data's statistics to the model's."""
    channels, found = channels_of(model.config), inputs.shape[0]
    if found not in (1, channels):
        raise refuse(KEY, f"It takes images of {channels} channel(s), and these have {found}.")
    size, pixels = size_taken(model.config, inputs, blueprint), blueprint.get("pixels")

    def per_channel(values: Any) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).expand(channels).reshape(-1, 1, 1)

    mean, deviation = per_channel(inputs.mean), per_channel(inputs.deviation)
    usual_mean = per_channel(pixels["mean"]) if pixels else mean
    usual_deviation = per_channel(pixels["deviation"]) if pixels else deviation
    model.register_buffer("rescale_factor", deviation / usual_deviation, persistent=False)
    model.register_buffer("rescale_shift", (mean - usual_mean) / usual_deviation, persistent=False)

    def arguments(self: Any, images: Tensor) -> dict[str, Tensor]:
        if size != inputs.shape[1:]:
            images = functional.interpolate(images, size, mode="bilinear")
        images = images * self.rescale_factor + self.rescale_shift
        return {"pixel_values": images.flip(1) if pixels and pixels.get("bgr") else images}

    return arguments
