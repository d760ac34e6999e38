"""Layers whose training pass is one operator, and so takes less time and keeps fewer activations.

Each keeps its class's name and parameters. It runs that class's own `forward` in evaluation, in a
trace, and when a part of it has a hook, as sharded and tensor-parallel parts do.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.runtime.device import is_traced


def fuse_layers(model: Any) -> None:
    """Fuse LoRA's dense layers, and the norms and MLPs that have the very code of Llama's."""
    from transformers.activations import SiLUActivation
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    for layer in model.modules():
        fused: type
        if _same_forward(layer, LlamaRMSNorm):
            fused = FusedNorm
        elif _same_forward(layer, LlamaMLP) and type(layer.act_fn) in (nn.SiLU, SiLUActivation):
            fused = FusedMlp
        elif hasattr(layer, "lora_A") and type(layer).__name__ == "Linear":
            fused = FusedLora
        else:
            continue
        layer.__class__ = _subclass(fused, layer.__class__)


def _same_forward(layer: nn.Module, kind: Any) -> bool:
    own = getattr(type(layer).forward, "__code__", None)
    return all(
        getattr(own, part, None) == getattr(kind.forward.__code__, part)
        for part in ("co_code", "co_names", "co_consts")
    )


@cache
def _subclass(fused: type, kind: type) -> type[Any]:
    return type(kind.__name__, (fused, kind), {"__module__": kind.__module__})


def _fuses(layer: nn.Module, states: Tensor, *skipped: nn.Module) -> bool:
    """Whether this is an eager training pass, in which nothing waits for a call of `skipped`."""
    watched = any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in skipped)
    return layer.training and torch.is_grad_enabled() and not (watched or is_traced(states))


class _Recipe(NamedTuple):
    """How to make a tensor again, cheaply, from others that the backward pass keeps anyway."""

    make: Callable[..., Tensor]
    parts: tuple[Tensor, ...]
    version: int
    """Of the tensor. After a change in place, the recipe no longer holds."""


def _with_recipe(made: Tensor, make: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    vars(made)["recipe"] = _Recipe(make, tuple(part.detach() for part in parts), made._version)
    return made


def _recipe_of(states: Tensor) -> _Recipe:
    recipe: _Recipe | None = vars(states).get("recipe")
    if recipe and recipe.version == states._version:
        return recipe
    return _Recipe(lambda same: same, (states.detach(),), states._version)


class FusedNorm(nn.Module):
    """RMS normalization that keeps only its input."""

    weight: Tensor
    variance_epsilon: float

    def forward(self, hidden_states: Tensor) -> Tensor:
        if hidden_states.dtype != torch.float32 or not _fuses(self, hidden_states):
            return cast(Tensor, super().forward(hidden_states))
        lengths = torch.linalg.vector_norm(hidden_states.detach(), dim=-1, keepdim=True)
        factors = (lengths.square() / hidden_states.shape[-1] + self.variance_epsilon).rsqrt()
        # A copy, as a shard's weight may be gone when the next layer's backward pass needs it.
        parts = hidden_states, factors, self.weight.clone()
        return _with_recipe(_Normalize.apply(*parts), _normalized, *parts)  # type: ignore[no-untyped-call]


def _normalized(states: Tensor, factors: Tensor, weight: Tensor) -> Tensor:
    return (states * factors).mul_(weight)


class _Normalize(torch.autograd.Function):
    """`factors` are 1 / RMS. The gradient of `states` includes what flows through them."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, factors: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(states, factors, weight)
        return _normalized(states, factors, weight)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (states, factors, weight), (of_output,) = ctx.saved_tensors, of_outputs
        along, of_weight = of_output * states, None
        if ctx.needs_input_grad[2]:
            of_weight = factors.flatten() @ along.reshape(-1, len(weight))
        pull = (along @ weight)[..., None] * factors.square() / len(weight)
        return (of_output * weight).addcmul_(states, pull, value=-1).mul_(factors), None, of_weight


class FusedMlp(nn.Module):
    """An MLP gated by SiLU, which keeps two wide activations and not four."""

    act_fn: nn.Module
    gate_proj: nn.Module
    up_proj: nn.Module
    down_proj: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        if not _fuses(self, x, self.act_fn):
            return cast(Tensor, super().forward(x))
        parts = self.gate_proj(x), self.up_proj(x)
        return cast(Tensor, self.down_proj(_with_recipe(_Gate.apply(*parts), _gated, *parts)))  # type: ignore[no-untyped-call]


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate).mul_(up)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), (of_output,) = ctx.saved_tensors, of_outputs
        return torch.ops.aten.silu_backward(of_output, gate).mul_(up), _gated(gate, of_output)


class FusedLora(nn.Module):
    """peft's dense layer with its one adapter, which is added in place."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        layer: Any = self
        base, dropout = layer.base_layer, layer.lora_dropout["default"]
        down, up = layer.lora_A["default"], layer.lora_B["default"]
        plain = isinstance(dropout, nn.Identity) and not (args or kwargs or layer.disable_adapters)
        if not (plain and _fuses(self, x, base, down, up)):
            return cast(Tensor, super().forward(x, *args, **kwargs))
        device, recipe = x.device.type, _recipe_of(x)
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        weight = base.weight.T if layer.fan_in_fan_out else base.weight
        how = _Adapting(layer.scaling["default"], dtype, recipe.make)
        with torch.autocast(device, enabled=False):
            tensors = x, down.weight, up.weight, weight, base.bias
            return cast(Tensor, _Adapt.apply(*tensors, how, *recipe.parts))  # type: ignore[no-untyped-call]


class _Adapting(NamedTuple):
    scale: float
    dtype: torch.dtype
    make_input: Callable[..., Tensor]


class _Adapt(torch.autograd.Function):
    """`states @ (weight + scale * up @ down).T + bias`, where `weight` and `bias` are frozen."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        down: Tensor,
        up: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        how: _Adapting,
        *input_parts: Tensor,
    ) -> Tensor:
        rows = states.reshape(-1, states.shape[-1]).to(how.dtype)
        inner = (rows @ down.to(how.dtype).T).mul_(how.scale)
        output = rows.new_empty(*states.shape[:-1], len(weight))
        flat = torch.mm(rows, weight.to(how.dtype).T, out=output.view(len(rows), -1))
        flat.addmm_(inner, up.to(how.dtype).T)
        ctx.how = how
        ctx.save_for_backward(down, up, weight, inner, *input_parts)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, *of_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (down, up, weight, inner, *input_parts), how = ctx.saved_tensors, ctx.how
        of_rows, states = of_outputs[0].reshape(len(inner), -1), how.make_input(*input_parts)
        of_inner = (of_rows @ up.to(how.dtype)).mul_(how.scale)
        of_down, of_states = of_inner.T @ states.reshape(len(inner), -1).to(how.dtype), None
        of_up = (inner.T @ of_rows).T
        if ctx.needs_input_grad[0]:
            of_states = (of_rows @ weight.to(how.dtype)).addmm_(of_inner, down.to(how.dtype))
            of_states = of_states.view(states.shape)
        return of_states, of_down, of_up, *[None] * (3 + len(input_parts))
