"""A small network that classifies texts with no pretraining."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.schema.model.text_classifier import TextClassifierSpec
from trainer.signature import Advice, Signature, TokenInputs

# Small, so that a token that training never saw says next to nothing.
_INITIAL_DEVIATION = 0.02


class TextClassifier(nn.Module):
    """Embeddings, residual convolutions, and a head on their sum and maximum over the text.

    Padding is zero at every stage, so an output does not depend on how much of it there is.
    """

    def __init__(self, spec: TextClassifierSpec, inputs: TokenInputs, outputs: int) -> None:
        super().__init__()
        self.padding = -1 if inputs.padding is None else inputs.padding
        self.tokens = nn.Embedding(inputs.vocabulary, spec.width)
        nn.init.normal_(self.tokens.weight, std=_INITIAL_DEVIATION)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(spec.width, spec.width, 3, padding=1) for _ in range(spec.layers)
        )
        self.norm = nn.LayerNorm(2 * spec.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.head = nn.Linear(2 * spec.width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens.ne(self.padding)[:, None]
        states = self.dropout(self.tokens(tokens)).transpose(1, 2) * real
        for convolution in self.convolutions:
            states = states + functional.gelu(convolution(states)) * real
        total = states.sum(dim=2) * real.sum(dim=2).clamp(min=1).float().rsqrt()
        peak = states.relu().amax(dim=2)
        outputs: Tensor = self.head(self.dropout(self.norm(torch.cat([total, peak], dim=1))))
        return outputs


def build(spec: TextClassifierSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if not isinstance(signature.inputs, TokenInputs) or signature.task == "language_model":
        raise refuse(
            "model.type",
            "text_classifier needs labelled texts: data=text with a data.label. "
            "For a language model, use gpt or huggingface.",
        )
    outputs = spec.width if signature.task == "similarity" else signature.outputs
    return TextClassifier(spec, signature.inputs, outputs)


def advise(spec: TextClassifierSpec, signature: Signature) -> Advice:
    return Advice({"optimizer": {"lr": 2e-3, "weight_decay": 0.1}}, patience=3)
