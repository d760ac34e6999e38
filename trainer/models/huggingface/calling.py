"""Makes a transformers model a function from one tensor to another."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.models.huggingface.architecture import KEY
from trainer.models.token_head import score_logits
from trainer.signature import ImageInputs, Signature, TokenInputs

Arguments = Callable[[Any, Tensor], dict[str, Tensor]]


def make_plain(model: Any, signature: Signature, pixels: dict[str, Any] | None) -> nn.Module:
    """Give a model a `forward` from one tensor to its logits.

    Its class is swapped for a subclass, as a wrapper would put a prefix on every name.
    """
    inputs, network = signature.inputs, type(model)
    if isinstance(inputs, ImageInputs):
        arguments = _image_arguments(model, inputs, pixels)
    else:
        arguments = _text_arguments(cast(TokenInputs, inputs))

    def logits_of(self: Any, given: dict[str, Tensor]) -> Tensor:
        logits: Tensor = network.forward(self, **given, return_dict=True).logits
        # A language model's vocabulary may be rounded up from its tokenizer's.
        return logits if logits.shape[-1] == signature.outputs else logits[..., : signature.outputs]

    def forward(self: Any, batch: Tensor) -> Tensor:
        return logits_of(self, arguments(self, batch))

    def continue_texts(
        self: Any, tokens: Tensor, positions: Tensor | None = None, targets: Tensor | None = None
    ) -> Any:
        given = {"input_ids": tokens.long()}
        if positions is None:
            given["attention_mask"] = torch.ones_like(given["input_ids"])
        else:  # with a mask, transformers would not look for packed conversations
            given["position_ids"] = positions.long()
        logits = logits_of(self, given)
        return logits if targets is None else score_logits(logits, targets)

    members = {"forward": forward, "__module__": network.__module__, "network": network}
    if signature.task == "language_model":
        members |= {"forward": continue_texts, "scores_targets": True}
    model.__class__ = type(network.__name__, (network,), members)
    return cast(nn.Module, model)


def _text_arguments(inputs: TokenInputs) -> Arguments:
    def arguments(_: Any, tokens: Tensor) -> dict[str, Tensor]:
        real = torch.ones_like(tokens, dtype=torch.bool)
        if inputs.padding is not None:
            # An empty text must still have something to attend to.
            first = torch.arange(tokens.shape[1], device=tokens.device) == 0
            real = (tokens != inputs.padding) | first
        return {"input_ids": tokens.long(), "attention_mask": real.long()}

    return arguments


def _image_arguments(model: Any, inputs: ImageInputs, pixels: dict[str, Any] | None) -> Arguments:
    """Resize images, and rescale them from the data's statistics to the model's."""
    channels, found = getattr(model.config, "num_channels", 3), inputs.shape[0]
    if found not in (1, channels):
        raise refuse(KEY, f"It takes images of {channels} channel(s), and these have {found}.")
    size = getattr(model.config, "image_size", None) or inputs.shape[1:]
    size = (size, size) if isinstance(size, int) else tuple(size)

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
        return {"pixel_values": images * self.rescale_factor + self.rescale_shift}

    return arguments
