"""Several networks for the weights of one: only their input scales and heads are their own."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.signature import MEMBERS


class Ensemble(nn.Module):
    """In training it returns every member's outputs, each for its own loss. Else their mean."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        task: str,
        *,
        members: int,
        width: int,
        depth: int,
        dropout: float,
    ) -> None:
        super().__init__()
        self._task = task
        # Random signs make the shared layers another function for each member.
        self.scales = nn.Parameter(torch.randint(2, (members, inputs)) * 2.0 - 1)
        widths = [inputs, *[width] * depth]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.dropout = nn.Dropout(dropout)
        bound = 1 / math.sqrt(width)
        self.heads = nn.Parameter(torch.empty(members, width, outputs).uniform_(-bound, bound))
        self.biases = nn.Parameter(torch.zeros(members, outputs))

    def forward(self, inputs: Tensor) -> Tensor | dict[str, Tensor]:
        values = inputs[:, None] * self.scales
        for layer in self.layers:
            values = layer(values).relu()
            if self.training and self.dropout.p:
                # One mask for all members: drawing one for each would cost as much as the layer.
                values = values * self.dropout(torch.ones_like(values[:, :1]))
        outputs = torch.bmm(values.transpose(0, 1), self.heads).transpose(0, 1) + self.biases
        return {MEMBERS: outputs} if self.training else self._mean(outputs)

    def _mean(self, outputs: Tensor) -> Tensor:
        """For classes, logits of the mean probability, which one sure member cannot dominate."""
        if self._task == "classification":
            return outputs.log_softmax(dim=2).logsumexp(dim=1) - math.log(len(self.scales))
        if self._task == "multilabel":
            log_yes, log_no = -functional.softplus(-outputs), -functional.softplus(outputs)
            return log_yes.logsumexp(dim=1) - log_no.logsumexp(dim=1)
        return outputs.mean(dim=1)
