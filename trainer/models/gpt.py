"""A decoder-only transformer, laid out as GPT-2 is but with no biases."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.layout.parallel_plan import ParallelPlan
from trainer.schema.model.gpt import GptSpec
from trainer.signature import Advice, Signature, TokenInputs

_INITIAL_DEVIATION = 0.02


class Attention(nn.Module):
    """Causal self-attention with several heads."""

    def __init__(self, spec: GptSpec) -> None:
        super().__init__()
        self.head_width = spec.width // spec.heads
        self.dropout = spec.dropout
        self.query_key_value = nn.Linear(spec.width, 3 * spec.width, bias=False)
        self.output = nn.Linear(spec.width, spec.width, bias=False)

    def forward(self, states: Tensor) -> Tensor:
        # Under tensor parallelism, only some of the heads are here.
        parts = self.query_key_value(states).unflatten(2, (3, -1, self.head_width)).unbind(dim=2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(
            query, key, value, dropout_p=self.dropout if self.training else 0.0, is_causal=True
        )
        output: Tensor = self.output(mixed.transpose(1, 2).flatten(2))
        return output


class TransformerBlock(nn.Module):
    """Attention and then a two-layer MLP, each normalized first and added to its input."""

    pattern_alias = "Block"

    def __init__(self, spec: GptSpec) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(spec.width, bias=False)
        self.attention = Attention(spec)
        self.norm2 = nn.LayerNorm(spec.width, bias=False)
        self.fc1 = nn.Linear(spec.width, 4 * spec.width, bias=False)
        self.fc2 = nn.Linear(4 * spec.width, spec.width, bias=False)
        self.dropout = nn.Dropout(spec.dropout)

    def forward(self, states: Tensor) -> Tensor:
        states = states.add(self.dropout(self.attention(self.norm1(states))))
        change = self.dropout(self.fc2(functional.gelu(self.fc1(self.norm2(states)))))
        return states.add(change)


class Gpt(nn.Module):
    """Maps tokens to the logits of the next token. The head shares the embedding's weights."""

    def __init__(self, spec: GptSpec, inputs: TokenInputs) -> None:
        super().__init__()
        self.tokens = nn.Embedding(inputs.vocabulary, spec.width)
        self.places = nn.Embedding(inputs.length, spec.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.blocks = nn.Sequential(*(TransformerBlock(spec) for _ in range(spec.layers)))
        self.norm = nn.LayerNorm(spec.width, bias=False)
        self.head = nn.Linear(spec.width, inputs.vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, weight in self.named_parameters():
            # What the blocks add starts smaller, so that its sum does not grow with depth.
            addends = 2 * spec.layers if name.endswith(("output.weight", "fc2.weight")) else 1
            if weight.ndim > 1:
                nn.init.normal_(weight, std=_INITIAL_DEVIATION / math.sqrt(addends))

    def forward(self, tokens: Tensor) -> Tensor:
        states = self.dropout(self.tokens(tokens) + self.places.weight[: tokens.shape[1]])
        logits: Tensor = self.head(self.norm(self.blocks(states)))
        return logits


def build(spec: GptSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if not isinstance(signature.inputs, TokenInputs) or signature.task != "language_model":
        raise refuse(
            "model.type",
            "gpt is a language model: it needs data=text with no data.label. "
            "To classify texts, use text_classifier or huggingface.",
        )
    return Gpt(spec, signature.inputs)


def parallel_plan(spec: GptSpec) -> ParallelPlan:
    return ParallelPlan(
        columns=["*.query_key_value", "*.fc1"],
        rows=["*.attention.output", "*.fc2"],
        layers=["blocks.*"],
        fused={"*.query_key_value": 3},
        counts={"model.heads": spec.heads},
    )


def advise(spec: GptSpec, signature: Signature) -> Advice:
    # The best rate falls as the width grows.
    lr = float(f"{min(3e-3, 0.4 / spec.width):.1g}")
    optimizer = {"lr": lr, "betas": [0.9, 0.99], "weight_decay": 0.1, "clip_norm": 1.0}
    return Advice({"optimizer": optimizer, "schedule": {"warmup": 100}}, patience=3)
