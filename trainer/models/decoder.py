"""A decoder-only transformer with the parameter names and arithmetic of transformers' Qwen3."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.layout.parallel_plan import ParallelPlan
from trainer.models.packing import Packing
from trainer.models.rms_norm import EPSILON, RMSNorm
from trainer.models.token_head import TokenHead
from trainer.schema.model.decoder import DecoderSpec
from trainer.signature import Advice, Signature, TokenInputs

_MANY_EXAMPLES = 3200

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Attention, from queries, keys and values of `[rows, heads, places, head width]`."""


class Cache(Protocol):
    """The keys and values of the tokens so far."""

    def update(self, key: Tensor, value: Tensor, layer: int, /) -> tuple[Tensor, Tensor]:
        """Add those of the new tokens, and return all of the layer's."""


class Rotary(nn.Module):
    """Gives the cosines and sines by which a head's numbers are turned at each position."""

    table: Tensor

    def __init__(self, spec: DecoderSpec, length: int) -> None:
        super().__init__()
        rates = 1 / spec.rope_theta ** (torch.arange(0.0, spec.head_width, 2) / spec.head_width)
        angles = torch.arange(float(length))[:, None, None] * rates
        cos, sin = angles.cos(), angles.sin()
        table = torch.stack([torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)])
        self.register_buffer("table", table, persistent=False)

    def forward(self, tokens: Tensor, positions: Tensor | None) -> Tensor:
        if positions is None:
            return self.table[:, None, : tokens.shape[1]]
        return self.table[:, positions.long()]


def _rotated(heads: Tensor, rotation: Tensor) -> Tensor:
    """Turn each number of a head's first half with its partner in the second."""
    (first, second), (cos, sin) = heads.chunk(2, dim=3), rotation.unbind()
    return torch.addcmul(heads * cos, torch.cat([second, first], dim=3), sin)


class Attention(nn.Module):
    """Self-attention with normalized and rotated queries and keys."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.head_width = spec.head_width
        self.q_proj = nn.Linear(spec.width, spec.width, bias=False)
        self.k_proj = nn.Linear(spec.width, spec.groups * spec.head_width, bias=False)
        self.v_proj = nn.Linear(spec.width, spec.groups * spec.head_width, bias=False)
        self.o_proj = nn.Linear(spec.width, spec.width, bias=False)
        self.q_norm = RMSNorm(spec.head_width)
        self.k_norm = RMSNorm(spec.head_width)

    def forward(self, states: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        # Under tensor parallelism, only some of the heads are here.
        query, key, value = (
            layer(states).unflatten(2, (-1, self.head_width))
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = _rotated(self.q_norm(query), rotation), _rotated(self.k_norm(key), rotation)
        mixed = attend(*(part.to(value.dtype).transpose(1, 2) for part in (query, key, value)))
        output: Tensor = self.o_proj(mixed.transpose(1, 2).flatten(2))
        return output


class GatedMlp(nn.Module):
    """A dense network of two layers, with SwiGLU between them."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(spec.width, spec.hidden_units, bias=False)
        self.up_proj = nn.Linear(spec.width, spec.hidden_units, bias=False)
        self.down_proj = nn.Linear(spec.hidden_units, spec.width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        hidden = functional.silu(self.gate_proj(states)) * self.up_proj(states)
        output: Tensor = self.down_proj(hidden)
        return output


class DecoderBlock(nn.Module):
    """Attention and then a dense network, each normalized first and added to its input."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.self_attn = Attention(spec)
        self.mlp = GatedMlp(spec)
        self.input_layernorm = RMSNorm(spec.width)
        self.post_attention_layernorm = RMSNorm(spec.width)
        self.dropout = nn.Dropout(spec.dropout)

    def forward(self, states: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        change = self.self_attn(self.input_layernorm(states), rotation, attend)
        states = states.add(self.dropout(change))
        return states.add(self.dropout(self.mlp(self.post_attention_layernorm(states))))


class DecoderBody(nn.Module):
    """Maps tokens to their last states."""

    def __init__(self, spec: DecoderSpec, inputs: TokenInputs) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(inputs.vocabulary, spec.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.rotary = Rotary(spec, inputs.length)
        self.layers = nn.ModuleList(DecoderBlock(spec) for _ in range(spec.layers))
        self.norm = RMSNorm(spec.width)

    def forward(self, tokens: Tensor, positions: Tensor | None, attends: list[Attend]) -> Tensor:
        states, rotation = self.dropout(self.embed_tokens(tokens)), self.rotary(tokens, positions)
        for layer, attend in zip(self.layers, attends, strict=True):
            states = layer(states, rotation, attend)
        normalized: Tensor = self.norm(states)
        return normalized


class Decoder(nn.Module):
    """Maps tokens to the logits of the next token."""

    scores_targets = True

    def __init__(self, spec: DecoderSpec, inputs: TokenInputs) -> None:
        super().__init__()
        self.model = DecoderBody(spec, inputs)
        self.lm_head = TokenHead(spec.width, inputs.vocabulary, bias=False)
        if spec.tied:
            self.lm_head.weight = self.model.embed_tokens.weight
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=_initial_deviation(name, weight.shape[1], spec))

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, targets: Tensor | None = None
    ) -> Any:
        """Return the logits or, given `targets`, their `TokenScores`."""
        attend = _attend_causally if positions is None else Packing(positions).attend
        states = self.model(tokens, positions, [attend] * len(self.model.layers))
        return self.lm_head(states, targets)

    def next_logits(
        self, tokens: Tensor, positions: Tensor, visible: Tensor, cache: Cache
    ) -> Tensor:
        """The logits after the last of `tokens`, which follow those in `cache` and are added to it.

        `visible` is `[rows, 1, new tokens, all tokens]`, and says what each may attend to.
        """
        layers = range(len(self.model.layers))
        attends = [partial(_attend_with_cache, cache, layer, visible) for layer in layers]
        logits: Tensor = self.lm_head(self.model(tokens, positions, attends)[:, -1])
        return logits


def _attend_causally(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    # Not every kernel takes grouped keys, and a GPU would fall back to a slow one.
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (part.repeat_interleave(repeats, dim=1) for part in (key, value))
    return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


def _attend_with_cache(
    cache: Cache, layer: int, visible: Tensor, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    key, value = cache.update(key, value, layer)
    return functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)


def _initial_deviation(name: str, inputs: int, spec: DecoderSpec) -> float:
    # What the blocks add starts smaller, so that its sum does not grow with depth.
    addends = 2 * spec.layers if name.endswith(("o_proj.weight", "down_proj.weight")) else 1
    return 0.5 / math.sqrt(inputs * addends)


def build(spec: DecoderSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    return Decoder(spec, _tokens_of(signature))


def _tokens_of(signature: Signature) -> TokenInputs:
    if not isinstance(signature.inputs, TokenInputs) or signature.task != "language_model":
        raise refuse(
            "model.type",
            "decoder is a language model: it needs data=text with no data.label, or data=chat. "
            "To classify texts, use text_classifier or huggingface.",
        )
    return signature.inputs


def transformers_config(
    spec: DecoderSpec, signature: Signature, blueprint: dict[str, Any]
) -> dict[str, Any]:
    """The `config.json` of the architecture that takes this model's `state_dict` as it is."""
    inputs = _tokens_of(signature)
    return {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": inputs.vocabulary,
        "max_position_embeddings": inputs.length,
        "hidden_size": spec.width,
        "intermediate_size": spec.hidden_units,
        "hidden_act": "silu",
        "num_hidden_layers": spec.layers,
        "num_attention_heads": spec.query_heads,
        "num_key_value_heads": spec.groups,
        "head_dim": spec.head_width,
        "attention_bias": False,
        "rms_norm_eps": EPSILON,
        "rope_theta": spec.rope_theta,
        "tie_word_embeddings": spec.tied,
    }


def parallel_plan(spec: DecoderSpec) -> ParallelPlan:
    return ParallelPlan(
        columns=["*.[qkv]_proj", "*.gate_proj", "*.up_proj"],
        rows=["*.o_proj", "*.down_proj"],
        layers=["model.layers.*"],
        partial=["*.[qk]_norm.weight"],
        counts={"model.heads": spec.query_heads, "model.kv_heads": spec.groups},
    )


def advise(spec: DecoderSpec, signature: Signature) -> Advice:
    def rate(at_width_100: float) -> float:
        return float(f"{at_width_100 * min(1, 100 / spec.width):.2g}")

    warmup = max(20, spec.width // 4)
    optimizer = {"lr": rate(4e-3), "betas": [0.9, 0.99], "weight_decay": 0.1, "clip_norm": 1.0}
    # An epoch of a short text is only a few steps.
    half_life = "3epochs" if signature.examples >= _MANY_EXAMPLES else 300
    schedule = {"type": "exponential", "warmup": warmup, "every": half_life, "gamma": 0.5}
    return Advice(
        {"optimizer": optimizer, "schedule": schedule},
        patience=3,
        muon={"lr": rate(1e-2), "momentum": 0.8},
        annealing={"type": "wsd", "warmup": warmup, "decay_fraction": 0.6},
    )
