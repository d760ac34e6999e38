"""Turns a table's `image` columns into features, with a small convolutional network for each."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.models.tabular.inputs import spans_of
from trainer.signature import TableInputs

PICTURE_WIDTH = 64
"""The features that one column becomes."""

_LAST_SIDE = 4
_MOST_CHANNELS = 64
_GROUPS = 4
_DROPOUT = 0.2


def picture_columns(table: TableInputs) -> list[tuple[int, tuple[int, ...]]]:
    """Where each `image` column starts in a row, and the shape of its pictures."""
    return [(span.start, block.shape) for block, span in spans_of(table) if block.kind == "image"]


class Pictures(nn.Module):
    """One column's network. Each fold has its own, which the fold's members share."""

    def __init__(self, folds: int, start: int, shape: tuple[int, ...]) -> None:
        super().__init__()
        self._start, self._shape = start, shape
        channels, height, width = shape
        stages = max(1, ((max(height, width) - 1) // _LAST_SIDE).bit_length())
        widths = [channels, *(min(_MOST_CHANNELS, 16 * 2**stage) for stage in range(stages))]
        self.kernels = nn.ParameterList(
            _uniform(folds, after, before * 3 * 3) for before, after in pairwise(widths)
        )
        places = math.prod(-(-side // 2**stages) for side in (height, width))
        self.weight = _uniform(folds, PICTURE_WIDTH, widths[-1] * places)
        self.dropout = nn.Dropout(_DROPOUT)

    def forward(self, inputs: Tensor, folds: slice) -> Tensor:
        """Give `[folds, examples, PICTURE_WIDTH]`."""
        pixels = inputs[:, self._start : self._start + math.prod(self._shape)]
        pixels = torch.unflatten(pixels, 1, self._shape).to(memory_format=torch.channels_last)
        return torch.stack([self._features(pixels, k) for k in range(len(self.weight))[folds]])

    def _features(self, planes: Tensor, fold: int) -> Tensor:
        for kernels in self.kernels:
            planes = functional.conv2d(planes, kernels[fold].unflatten(1, (-1, 3, 3)), padding=1)
            planes = functional.max_pool2d(planes, 2, ceil_mode=True)
            planes = functional.group_norm(planes, _GROUPS).relu()
        return functional.linear(self.dropout(planes.flatten(1)), self.weight[fold])


def _uniform(folds: int, outputs: int, inputs: int) -> nn.Parameter:
    bound = 1 / math.sqrt(inputs)
    return nn.Parameter(torch.empty(folds, outputs, inputs).uniform_(-bound, bound))
