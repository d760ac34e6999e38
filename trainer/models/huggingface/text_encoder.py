"""A pretrained model that gives a vector for each text, as sentence-transformers computes it."""

from collections.abc import Callable
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.hub import reading
from trainer.models.huggingface.architecture import KEY
from trainer.models.huggingface.calling import with_members
from trainer.models.huggingface.sentence_modules import module_file, read_modules
from trainer.signature import Signature, TokenInputs

ENCODER = "encoder"
"""The blueprint's entry."""
AFTER_POOLING = "after_pooling"
"""The name of the layers that the network gains."""


def _weighted_mean(states: Tensor, weights: Tensor) -> Tensor:
    return (states * weights).sum(dim=1) / weights.sum(dim=1)


# Each takes `[texts, T, width]`, and `[texts, T, 1]` with 1 for a token and 0 for padding.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, real: states[:, 0],
    "max": lambda states, real: states.masked_fill(real == 0, -torch.inf).amax(dim=1),
    "mean": _weighted_mean,
    "mean_sqrt_len_tokens": lambda states, real: (states * real).sum(1) / real.sum(1).sqrt(),
    "weightedmean": lambda states, real: _weighted_mean(states, real * real.long().cumsum(dim=1)),
    "lasttoken": lambda states, real: _weighted_mean(
        states, real - functional.pad(real[:, 1:], (0, 0, 0, 1))
    ),
}


class Normalize(nn.Module):
    """Gives each vector a length of 1."""

    def forward(self, vectors: Tensor) -> Tensor:
        return functional.normalize(vectors.float(), dim=-1)


class Dense(nn.Module):
    """A dense layer and its activation, from an entry of `SentenceModules.layers`."""

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__()
        self.path: str = config["path"]
        self.linear = nn.Linear(config["in_features"], config["out_features"], config["bias"])
        self.activation: nn.Module = getattr(nn, config["activation"])()

    def forward(self, vectors: Tensor) -> Tensor:
        outputs: Tensor = self.activation(self.linear(vectors))
        return outputs


def describe_encoder(name: str) -> dict[str, Any]:
    """The blueprint's entry for the steps after the transformer."""
    modules = read_modules(name)
    return {ENCODER: {n: getattr(modules, n) for n in ("pooling", "layers", "width", "prompts")}}


def make_encoder(model: Any, signature: Signature, encoder: dict[str, Any]) -> nn.Module:
    """Give a network with no head a `forward` from tokens to vectors."""
    layers = (Dense(c) if c["kind"] == "Dense" else Normalize() for c in encoder["layers"])
    model.add_module(AFTER_POOLING, nn.Sequential(*layers))
    padding = cast(int, cast(TokenInputs, signature.inputs).padding)
    filler = getattr(model.config, "pad_token_id", None) or 0

    def forward(self: Any, tokens: Tensor) -> Tensor:
        real = tokens != padding
        given = torch.where(real, tokens, filler).long()
        # An empty text must still have something to attend to.
        real = real | (torch.arange(tokens.shape[1], device=tokens.device) == 0)
        states = self.network.forward(
            self, input_ids=given, attention_mask=real.long(), return_dict=True
        ).last_hidden_state.float()
        pooled = [_POOLINGS[mode](states, real[..., None].float()) for mode in encoder["pooling"]]
        vectors: Tensor = self.get_submodule(AFTER_POOLING)(torch.cat(pooled, dim=1))
        return vectors[:, : encoder["width"]]

    return with_members(model, forward=forward)


def load_dense_layers(model: Any, name: str) -> None:
    """Load the weights of an encoder's dense layers, which lie in folders of their own."""
    for layer in getattr(model, AFTER_POOLING, ()):
        if isinstance(layer, Dense):
            with reading(KEY, name, "dense layer") as path:
                if (file := module_file(path, "model.safetensors", layer.path)) is None:
                    reason = "Other formats are pickles, and are not read."
                    raise refuse(KEY, f"It has no {layer.path}/model.safetensors. {reason}")
                layer.load_state_dict(load_file(file))
