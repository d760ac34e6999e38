"""A decoder-only transformer, laid out as GPT-2 is but with no biases."""

import math
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.layout.parallel_plan import ParallelPlan
from trainer.models.packing import Packing
from trainer.models.token_head import TokenHead, score_logits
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

    def forward(self, states: Tensor, packing: Packing | None = None) -> Tensor:
        # Under tensor parallelism, only some of the heads are here.
        parts = self.query_key_value(states).unflatten(2, (3, -1, self.head_width)).unbind(dim=2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        dropout = self.dropout if self.training else 0.0
        if packing:
            mixed = packing.attend(query, key, value, dropout)
        else:
            mixed = functional.scaled_dot_product_attention(
                query, key, value, dropout_p=dropout, is_causal=True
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

    def forward(self, states: Tensor, packing: Packing | None = None) -> Tensor:
        states = states.add(self.dropout(self.attention(self.norm1(states), packing)))
        change = self.dropout(self.fc2(functional.gelu(self.fc1(self.norm2(states)))))
        return states.add(change)


class _Blocks(nn.Sequential):
    def forward(self, input: Tensor, packing: Packing | None = None) -> Tensor:
        for block in self:
            input = block(input, packing)
        return input


class Gpt(nn.Module):
    """Maps tokens to the logits of the next token. The head shares the embedding's weights."""

    scores_targets = True

    def __init__(self, spec: GptSpec, inputs: TokenInputs, chunked_head: bool = True) -> None:
        super().__init__()
        self.tokens = nn.Embedding(inputs.vocabulary, spec.width)
        self.places = nn.Embedding(inputs.length, spec.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.blocks = _Blocks(*(TransformerBlock(spec) for _ in range(spec.layers)))
        self.norm = nn.LayerNorm(spec.width, bias=False)
        head = TokenHead if chunked_head else nn.Linear
        self.head = head(spec.width, inputs.vocabulary, bias=False)
        self.head.weight = self.tokens.weight
        for name, weight in self.named_parameters():
            # What the blocks add starts smaller, so that its sum does not grow with depth.
            addends = 2 * spec.layers if name.endswith(("output.weight", "fc2.weight")) else 1
            if weight.ndim > 1:
                nn.init.normal_(weight, std=_INITIAL_DEVIATION / math.sqrt(addends))

    def forward(
        self, tokens: Tensor, positions: Tensor | None = None, targets: Tensor | None = None
    ) -> Any:
        """Return the logits or, given `targets`, their `TokenScores`."""
        states = self.tokens(tokens)
        if positions is None:
            states, packing = states + self.places.weight[: tokens.shape[1]], None
        else:
            states, packing = states + self.places(positions), Packing(positions)
        states = self.norm(self.blocks(self.dropout(states), packing))
        if isinstance(self.head, TokenHead):
            return self.head(states, targets)
        return self.head(states) if targets is None else score_logits(self.head(states), targets)


def design(spec: GptSpec, signature: Signature) -> dict[str, Any]:
    """Switch on the chunked head. It rounds otherwise, so a run stored without it has none."""
    return {"chunked_head": True}


def build(spec: GptSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if not isinstance(signature.inputs, TokenInputs) or signature.task != "language_model":
        raise refuse(
            "model.type",
            "gpt is a language model: it needs data=text with no data.label. "
            "To classify texts, use text_classifier or huggingface.",
        )
    return Gpt(spec, signature.inputs, blueprint.get("chunked_head", False))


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
