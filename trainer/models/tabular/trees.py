"""Boosted trees as a frozen module. They find the sharp steps that a network blurs."""

from itertools import accumulate

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from trainer.models.tabular.boosting import DEPTH, LEAVES, boost
from trainer.models.tabular.inputs import places_of, spans_of, table_of
from trainer.models.tabular.labelled import Array, Labelled
from trainer.models.tabular.splits import binned
from trainer.models.tabular.statistics import target_statistics
from trainer.runtime.device import is_readable
from trainer.signature import Signature

_FEW_ROWS = 8
_MOST_ONE_HOT = 8
"""A category with more values also gets target statistics."""
_MOST_STATISTICS = 8
"""For each such category, where there are many outputs."""


def frozen(*shape: int, dtype: torch.dtype = torch.float32) -> nn.Parameter:
    """Zeros for a tensor that is fitted once, and which no step copies or changes."""
    return nn.Parameter(torch.zeros(shape, dtype=dtype), requires_grad=False)


def fill(parameter: Tensor, values: Array) -> None:
    parameter.detach().numpy()[...] = values


class Trees(nn.Module):
    """Each fold's sum of trees, over the numbers, flags, categories and target statistics."""

    places: Tensor
    offsets: Tensor
    new_offsets: Tensor
    level_values: Tensor

    def __init__(self, signature: Signature, count: int) -> None:
        super().__init__()
        table, folds, outputs = table_of(signature), signature.folds, signature.outputs
        self._places = places_of("plain", table) + places_of("number", table)
        self._categories = [
            (block, span)
            for block, span in spans_of(table)
            if block.rows or (block.kind == "category" and block.width > _MOST_ONE_HOT)
        ]
        sizes = [block.rows or block.width for block, _ in self._categories]
        self._starts = [*accumulate(sizes, initial=0)]
        binary = signature.task == "classification" and outputs == 2
        self._width = 1 if binary else min(outputs, _MOST_STATISTICS)
        self.register_buffer("places", torch.tensor(self._places).long(), persistent=False)
        offsets = [[LEAVES * at] for at in range(count)]  # on meta, `arange` imports for 1 s
        self.register_buffer("offsets", torch.tensor(offsets), persistent=False)
        starts = [
            [[LEAVES * ((2 * fold + 1) * count + at) for at in range(count)]]
            for fold in range(folds)
        ]
        self.register_buffer("new_offsets", torch.tensor(starts), persistent=False)
        levels = [[2**level] for level in reversed(range(DEPTH))]
        self.register_buffer("level_values", torch.tensor(levels), persistent=False)
        self.statistics = frozen(folds, self._starts[-1], self._width) if sizes else None
        self.columns = frozen(folds, DEPTH, count, dtype=torch.int64)
        self.thresholds = frozen(folds, DEPTH, count, 1)
        self.leaves = frozen(folds, 2, count * LEAVES, outputs)
        """For a fold's own rows, and then for new ones, where they are fitted to all the folds."""

    def forward(self, inputs: Tensor, fold: int, new: bool) -> Tensor:
        parts = [inputs.index_select(1, self.places)] if self._places else []
        for (block, span), start in zip(self._categories, self._starts, strict=False):
            assert self.statistics is not None
            table = self.statistics[fold, start : start + (block.rows or block.width)]
            cells = inputs[:, span.start : span.stop]
            if block.rows:
                known = cells[:, 0] * ((cells[:, 0] > 0) & (cells[:, 0] < block.rows))
                parts.append(table.index_select(0, known.long()))
            else:
                parts.append(cells @ table)
        features = torch.cat(parts, dim=1).T.contiguous()
        leaf = features.new_zeros(())
        for columns, thresholds in zip(self.columns[fold], self.thresholds[fold], strict=True):
            leaf = torch.add(
                (features.index_select(0, columns) > thresholds).float(), leaf, alpha=2
            )
        cells = leaf.long() + self.offsets
        return nn.functional.embedding(cells, self.leaves[fold, int(new)]).sum(dim=0)

    def of_all_folds(self, inputs: Tensor) -> Tensor:
        """Stack each fold's outputs for new rows."""
        folds, _, count = self.columns.shape
        if not is_readable(inputs) or len(inputs) > _FEW_ROWS:
            return torch.stack([self(inputs, fold, True) for fold in range(folds)])
        # For so few rows the time goes by the number of operators, so take all levels at once.
        parts = [inputs.index_select(1, self.places).expand(folds, -1, -1)] if self._places else []
        for (block, span), start in zip(self._categories, self._starts, strict=False):
            assert self.statistics is not None
            table = self.statistics.narrow(1, start, block.rows or block.width)
            cells = inputs.narrow(1, span.start, len(span))
            if block.rows:
                known = cells * ((cells > 0) & (cells < block.rows))
                parts.append(table.index_select(1, known.long().flatten()))
            else:
                parts.append(torch.bmm(cells.expand(folds, -1, -1), table))
        columns = self.columns.view(folds, 1, -1).expand(-1, len(inputs), -1)
        values = torch.cat(parts, dim=2).gather(2, columns).view(folds, -1, DEPTH, count)
        above = values > self.thresholds.view(folds, 1, DEPTH, count)
        cells = (above * self.level_values).sum(dim=2) + self.new_offsets
        return nn.functional.embedding(cells, self.leaves.flatten(0, 2)).sum(dim=2)

    def fit(self, examples: Labelled, random: Generator) -> tuple[Array, Array]:
        """Grow the trees. Returns their outputs out of fold, and by fold each input's gain."""
        folds, _, count = self.columns.shape
        shared = [binned(examples.inputs[:, place]) for place in self._places]
        by_fold = [shared + self._fit_statistics(examples, fold) for fold in range(folds)]
        bins, edges = (np.array([[pair[at] for pair in own] for own in by_fold]) for at in (0, 1))
        forest = boost(bins, examples, count, random)
        thresholds = edges[np.arange(folds)[:, None, None], forest.columns, forest.thresholds]
        fill(self.columns, forest.columns.transpose(0, 2, 1))
        fill(self.thresholds, thresholds.transpose(0, 2, 1)[..., None])
        fill(self.leaves, forest.leaves.reshape(self.leaves.shape))

        gains = np.zeros((folds, examples.inputs.shape[1]))
        gains[:, self._places], rest = np.split(forest.gains, [len(self._places)], axis=1)
        for at, (_, span) in enumerate(self._categories):
            own = rest[:, at * self._width :][:, : self._width]
            gains[:, span] += own.sum(axis=1, keepdims=True) / len(span)
        return forest.scored, gains[:, self._places]

    def _fit_statistics(self, examples: Labelled, fold: int) -> list[tuple[Array, Array]]:
        columns: list[tuple[Array, Array]] = []
        for (block, span), start in zip(self._categories, self._starts, strict=False):
            assert self.statistics is not None
            size, cells = block.rows or block.width, examples.inputs[:, span.start : span.stop]
            codes = cells[:, 0].astype(np.int64) if block.rows else cells.argmax(axis=1)
            table, own = target_statistics(codes, size, examples, fold, self._width)
            fill(self.statistics[fold, start : start + size], table)
            columns += map(binned, own)
        return columns
