"""Holds a pretrained model's frozen matrices in the 16-bit type that its files have.

A layer widens its weight as it uses it. That loses nothing, so the model computes the same bits
as one that is held in `float32`.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional

MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3", "gpt_neox"),
    *("bert", "distilbert", "roberta"),
)
"""Tested to give the same bits. Others may read a layer's weight, or its type, from outside it,
which the probe finds out for a language model."""


def narrow_frozen(model: Any, dtype: torch.dtype, freeze: Sequence[str], every_kind: bool) -> None:
    """Convert the weights of frozen dense layers and embeddings that will come from the files.

    With `every_kind`, so too those of GPT-2's dense layers, scaled embeddings and experts.
    """
    pretrained = {*model.base_model.modules(), model.get_output_embeddings()}
    users: dict[Tensor, list[tuple[str, nn.Module]]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        users.setdefault(parameter, []).append((name, model.get_submodule(name.rpartition(".")[0])))
    classes = {layer: _widening(layer.__class__, every_kind) for layer in pretrained}
    for parameter, layers in users.items():
        named = any(fnmatchcase(name, pattern) for name, _ in layers for pattern in freeze)
        seeded = any(".pooler." in name or ".lora_" in name for name, _ in layers)
        widens = all(classes.get(layer) for _, layer in layers)
        if (named or not parameter.requires_grad) and parameter.ndim > 1 and widens and not seeded:
            parameter.data = parameter.data.to(dtype)
            for _, layer in layers:
                layer.__class__ = classes[layer] or type(layer)


@cache
def _widening(kind: type[Any], every_kind: bool) -> type[Any] | None:
    """The class that computes as `kind` does, from 16-bit weights."""
    name = kind.__name__
    if kind in (nn.Linear, nn.Embedding):
        return WideningLinear if kind is nn.Linear else WideningEmbedding
    if every_kind and name.endswith("ScaledWordEmbedding"):
        return type(name, (_WideningRows, kind), {})
    if every_kind and (name == "Conv1D" or name.endswith("Experts")):
        return type(name, (_WideningLayer, kind), {})
    return None


@contextmanager
def _widened(weights: Sequence[Tensor], has_backward: bool) -> Iterator[list[Tensor]]:
    """Yield `float32` copies. A backward pass makes them again, or all would be held until then."""
    wide = [weight.float() for weight in weights]
    if not has_backward:
        yield wide
        return
    sources = {id(each): weight for each, weight in zip(wide, weights, strict=True)}

    def pack(saved: Tensor) -> Any:
        weight = sources.get(id(saved if saved._base is None else saved._base))
        if weight is None or weight.dtype == saved.dtype:
            return saved.detach()
        return weight, saved.shape, saved.stride(), saved.storage_offset()

    def unpack(packed: Any) -> Any:
        if isinstance(packed, Tensor):
            return packed
        weight, shape, strides, offset = packed
        return weight.as_strided(shape, strides, weight.storage_offset() + offset).float()

    with saved_tensors_hooks(pack, unpack):
        yield wide


class WideningLinear(nn.Linear):
    """A dense layer with a frozen 16-bit weight, which computes as if that were `float32`."""

    def forward(self, input: Tensor) -> Tensor:
        device = input.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            return functional.linear(input, self.weight, self.bias)
        with _widened([self.weight], input.requires_grad) as (wide,):
            return functional.linear(input, wide, self.bias)


class WideningEmbedding(nn.Embedding):
    """An embedding with a frozen 16-bit table, which gives `float32` rows."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class _WideningRows(nn.Embedding):
    """Runs a subclass of `nn.Embedding` on a wide copy of the rows that it looks up."""

    def forward(self, input: Tensor) -> Tensor:
        wide = copy.copy(self)
        rows: Any = functional.embedding(input.flatten(), self.weight).float()
        wide._parameters, wide.padding_idx = {"weight": rows}, None
        places = torch.arange(input.numel(), device=input.device).view(input.shape)
        return super(_WideningRows, wide).forward(places)


class _WideningLayer(nn.Module):
    """Runs any layer on wide copies of its own 16-bit weights."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        narrow = {n: p for n, p in self._parameters.items() if p is not None and p.itemsize == 2}
        with _widened(list(narrow.values()), torch.is_grad_enabled()) as weights:
            wide: Any = copy.copy(self)
            wide._parameters = self._parameters | dict(zip(narrow, weights, strict=True))
            return super(_WideningLayer, wide).forward(*args, **kwargs)
