"""The gradients of embedding tables, as the rows that were looked up and a vector for each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.distributed.group import Group
from trainer.distributed.ragged import RaggedGather
from trainer.runtime.device import is_readable


class RowGradient(NamedTuple):
    """A table's gradient. A row may come several times, and its values then add up."""

    rows: Tensor
    values: Tensor

    def dense(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like).index_add_(0, self.rows, self.values)

    def only(self, kept: Tensor) -> "RowGradient":
        return RowGradient(self.rows[kept], self.values[kept])


class RowSums(NamedTuple):
    """A table's gradient, with all of a row's at each place where that row comes."""

    rows: Tensor
    values: Tensor
    squares: Tensor
    """Its squared norm."""


RowGradients = Mapping[str, RowGradient]
"""By the name of a table's weight."""


def sparse_tables(model: nn.Module) -> dict[str, nn.Embedding]:
    """Find the embeddings that ask for updates by row, by the names of their weights."""
    names = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    return {
        f"{name}.weight".removeprefix("."): layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Embedding)
        and type(layer).forward is nn.Embedding.forward
        and layer.sparse
        and (layer.max_norm, layer.scale_grad_by_freq) == (None, False)
        and (names[id(layer.weight)], layer.weight.dtype) == (1, torch.float32)
    }


class Lookups:
    """Makes each look-up a leaf of the graph, so that no gradient has the size of a table."""

    def __init__(self, layers: Mapping[str, nn.Embedding]) -> None:
        self.layers = layers
        self._made: list[tuple[str, Tensor, Tensor]] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Take over the layers' `forward`, and forget earlier look-ups. It can be traced."""
        self._made = []
        for name, layer in self.layers.items():
            vars(layer)["forward"] = partial(self._look_up, name)
        try:
            yield
        finally:
            for layer in self.layers.values():
                del vars(layer)["forward"]

    @property
    def leaves(self) -> list[Tensor]:
        return [vectors for _, _, vectors in self._made]

    def gradients(self, of_leaves: Sequence[Tensor | None]) -> dict[str, RowGradient]:
        """Each trained table's gradient, given those of the first `leaves`."""
        parts: dict[str, list[RowGradient]] = {
            name: [] for name, layer in self.layers.items() if self._is_trained(name)
        }
        for (name, rows, _), values in zip(self._made, of_leaves, strict=False):
            if values is not None:
                rows, values = rows.reshape(-1), values.reshape(rows.numel(), values.shape[-1])
                if (padding := self.layers[name].padding_idx) is not None:
                    values = torch.where(rows[:, None] == padding, 0, values)
                parts[name].append(RowGradient(rows.long(), values))
        return {name: joined(own or [self._empty(name)]) for name, own in parts.items()}

    def _look_up(self, name: str, input: Tensor) -> Tensor:
        vectors = self._fetch(name, input)
        if not (torch.is_grad_enabled() and self._is_trained(name)):
            return vectors
        self._made.append((name, input, vectors.requires_grad_()))
        return vectors.clone()  # which the model may change in place

    def _fetch(self, name: str, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self.layers[name].weight.detach())

    def _is_trained(self, name: str) -> bool:
        return True

    def _empty(self, name: str) -> RowGradient:
        weight = self.layers[name].weight
        return RowGradient(weight.new_zeros(0, dtype=torch.int64), weight.detach()[:0])


def joined(parts: Sequence[RowGradient]) -> RowGradient:
    """The sum of several gradients of one table."""
    return parts[0] if len(parts) == 1 else RowGradient(*map(torch.cat, zip(*parts, strict=True)))


def add_up(gradient: RowGradient) -> RowSums:
    """Add up each row's values, in the order in which they come."""
    if not is_readable(gradient.rows):
        return add_up_in_fixed_shapes(gradient)
    rows, places = gradient.rows.unique(return_inverse=True)
    values = gradient.values.new_zeros(len(rows), gradient.values.shape[1])
    return RowSums(rows, values.index_add_(0, places, gradient.values), values.square().sum())


def add_up_in_fixed_shapes(gradient: RowGradient) -> RowSums:
    """Do as `add_up`, but keep the repeated rows: to count the others, a GPU is waited for."""
    firsts = torch.searchsorted(gradient.rows.sort().values, gradient.rows)
    sums = torch.zeros_like(gradient.values).index_add_(0, firsts, gradient.values)
    return RowSums(gradient.rows, sums[firsts], sums.square().sum())


class RowExchange:
    """Gives every rank the rows of all ranks, with one collective for all tables."""

    def __init__(self) -> None:
        self._gather = RaggedGather()

    def total(self, group: Group, own: RowGradients) -> RowGradients:
        """Join the ranks' gradients, in rank order."""
        if group.size == 1 or not own:
            return own
        pieces = [t for rows, values in own.values() for t in (rows.int(), _as_integers(values))]
        counts = pieces[0].new_tensor([len(rows) for rows, _ in own.values()])
        parts: dict[str, list[RowGradient]] = {name: [] for name in own}
        for packed in self._gather(group, torch.cat([counts, *pieces])):
            rest = packed[len(own) :]
            for name, count in zip(own, packed[: len(own)].tolist(), strict=True):
                width = own[name].values.shape[1]
                rows, values, rest = rest.tensor_split([count, count * (1 + width)])
                values = values.view(torch.float32).view(count, width)
                parts[name].append(RowGradient(rows.long(), values))
        return {name: joined(each) for name, each in parts.items()}


def _as_integers(values: Tensor) -> Tensor:
    return values.contiguous().view(-1).view(torch.int32)
