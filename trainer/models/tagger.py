"""A small network that tags words with no pretraining."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from trainer.errors import refuse
from trainer.schema.model.tagger import TaggerSpec
from trainer.signature import Advice, Signature, TokenInputs

_DILATIONS = (1, 3, 6)
"""The default tokenizer gives a word three tokens, so these reach it, and one and two words on."""
_INITIAL_DEVIATION = 0.1


class Tagger(nn.Module):
    """Embeddings, residual dilated convolutions, and a head at each token.

    Padding is zero at every stage, so an output does not depend on how much of it there is.
    """

    def __init__(self, spec: TaggerSpec, inputs: TokenInputs, outputs: int) -> None:
        super().__init__()
        self.padding = -1 if inputs.padding is None else inputs.padding
        self.tokens = nn.Embedding(inputs.vocabulary, spec.width)
        nn.init.normal_(self.tokens.weight, std=_INITIAL_DEVIATION)
        self.convolutions = nn.ModuleList()
        for layer in range(spec.layers):
            step, reach = _DILATIONS[min(layer, len(_DILATIONS) - 1)], 1 if layer else 2
            self.convolutions.append(
                nn.Conv1d(spec.width, spec.width, 2 * reach + 1, 1, reach * step, step)
            )
        self.norm = nn.LayerNorm(spec.width)
        self.dropout = nn.Dropout(spec.dropout)
        self.head = nn.Linear(spec.width, outputs)

    def forward(self, tokens: Tensor) -> Tensor:
        real = tokens.ne(self.padding)[:, None]
        states = self.dropout(self.tokens(tokens)).transpose(1, 2) * real
        for convolution in self.convolutions:
            states = states + functional.gelu(convolution(states)) * real
        outputs: Tensor = self.head(self.dropout(self.norm(states.transpose(1, 2))))
        return outputs


def build(spec: TaggerSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if not isinstance(signature.inputs, TokenInputs) or signature.task != "tagging":
        raise refuse("model.type", "tagger needs words with their tags: data=tagged.")
    return Tagger(spec, signature.inputs, signature.outputs)


def advise(spec: TaggerSpec, signature: Signature) -> Advice:
    # No entity is found in the first steps, and a warm-up uses up no patience.
    first_steps = {"schedule": {"warmup": 100}}
    return Advice({"optimizer": {"lr": 3e-3, "weight_decay": 0.1}}, 4, open_ended=first_steps)
