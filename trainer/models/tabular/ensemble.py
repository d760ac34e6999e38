"""The dense layers of all of a model's networks, as batched products."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


class Layer(nn.Module):
    """A dense layer and its activation, with other weights for each fold and member."""

    def __init__(self, networks: tuple[int, int], inputs: int, width: int, active: int) -> None:
        super().__init__()
        bound = 1 / math.sqrt(active)
        self.weight = nn.Parameter(torch.empty(*networks, inputs, width).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(*networks, 1, width).uniform_(-0.3, 0.3))
        self.activation = nn.SiLU()

    def forward(self, values: Tensor, folds: slice) -> Tensor:
        outputs: Tensor = self.activation(_affine(values, self.weight[folds], self.bias[folds]))
        return outputs


class Ensemble(nn.Module):
    """Networks that share no weight. Values are `[folds, members, examples, width]`."""

    def __init__(
        self,
        networks: tuple[int, int],
        widths: list[int],
        outputs: int,
        *,
        active: int,
        dropout: float,
    ) -> None:
        """`widths` begins with that of the inputs, of which `active` are not zero at first."""
        super().__init__()
        self.layers = nn.ModuleList(
            Layer(networks, inputs, width, inputs if at else active)
            for at, (inputs, width) in enumerate(pairwise(widths))
        )
        self.dropout = nn.Dropout(dropout)
        self._width = widths[-1]
        bound = 0.1 / math.sqrt(widths[-1])
        self.heads = nn.Parameter(
            torch.empty(*networks, widths[-1], outputs).uniform_(-bound, bound)
        )
        self.biases = nn.Parameter(torch.zeros(*networks, 1, outputs))

    def forward(self, values: Tensor, folds: slice) -> Tensor:
        networks, values = values.shape[:2], values.flatten(0, 1)
        for layer in self.layers:
            values = layer(values, folds)
            if self.training and self.dropout.p:
                # One mask for all networks: drawing one for each would cost as much as the layer.
                values = values * self.dropout(values.new_ones(values.shape[1], self._width))
        return torch.unflatten(_affine(values, self.heads[folds], self.biases[folds]), 0, networks)


def _affine(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch.baddbmm(bias.flatten(0, 1), values, weight.flatten(0, 1))


def mean_of(task: str, outputs: Tensor) -> Tensor:
    """Average along the second axis. Classes go by probability, so no sure member dominates."""
    if task == "classification":
        return outputs.log_softmax(dim=-1).logsumexp(dim=1) - math.log(outputs.shape[1])
    if task == "multilabel":
        log_yes, log_no = -functional.softplus(-outputs), -functional.softplus(outputs)
        return log_yes.logsumexp(dim=1) - log_no.logsumexp(dim=1)
    return outputs.mean(dim=1)
