"""One tensor as the ranks of a stage hold it: checking its slices, and joining them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from trainer.checkpoint.format.streaming import TensorMeta
from trainer.checkpoint.format.tensors import dtype_name
from trainer.interchange.mindspore.ranks.folder import ranks_in_words
from trainer.interchange.mindspore.ranks.layout import Layout, Place
from trainer.interchange.mindspore.ranks.rank_file import RankTensor
from trainer.wording import excerpt


class MergeError(Exception):
    """The ranks' files do not make up a tensor. The message is in whole sentences."""


class CopiesDiffer(MergeError):
    """Two ranks should hold the same bytes, and do not."""

    def __init__(self, name: str, one: int, other: int) -> None:
        super().__init__(f"The copies of {excerpt(name)} in rank_{one} and rank_{other} differ.")
        self.name = name


def one_copy(name: str, copies: Mapping[int, RankTensor]) -> RankTensor:
    """Return one of some ranks' copies, once all are seen to be the same."""
    (rank, first), *others = copies.items()
    content = first.read() if others else None
    for other, copy in others:
        if copy.meta != first.meta or copy.read() != content:
            raise CopiesDiffer(name, rank, other)
    return first


@dataclass(frozen=True)
class Slices:
    """A tensor that a stage's layout cuts."""

    name: str
    stage: int
    layout: Layout
    by_rank: Mapping[int, RankTensor]
    """By rank. It is not empty."""

    @cached_property
    def meta(self) -> TensorMeta:
        """The type and shape of the whole, once `check` has passed."""
        first = next(iter(self.by_rank.values())).meta
        return TensorMeta(first.dtype, self.layout.whole_shape(first.shape))

    @cached_property
    def _by_place(self) -> dict[Place, dict[int, RankTensor]]:
        places: dict[Place, dict[int, RankTensor]] = {}
        for rank, tensor in self.by_rank.items():
            places.setdefault(self.layout.place_of(rank), {})[rank] = tensor
        return places

    @property
    def _distinct(self) -> dict[Place, RankTensor]:
        return {place: next(iter(copies.values())) for place, copies in self._by_place.items()}

    def check(self) -> None:
        """Raise `MergeError` unless each slice is there, has its shape, and equals its copies."""
        self._check_shapes()
        self._check_complete()
        for copies in self._by_place.values():
            one_copy(self.name, copies)

    def load(self) -> torch.Tensor:
        """Join the slices, reading one at a time."""
        whole = torch.empty(self.meta.shape, dtype=self.meta.dtype)
        for place, tensor in self._distinct.items():
            whole[self.layout.region(place, self.meta.shape)] = tensor.load()
        return whole

    def is_alike(self) -> bool:
        """Whether there are several slices, and all have the same bytes."""
        return len(self._by_place) > 1 and _all_equal(self._distinct.values())

    def has_alike_pieces(self) -> bool:
        """Whether optimizer sharding left the pieces of each part with the same bytes."""
        parts: dict[tuple[int, ...], list[RankTensor]] = {}
        for place, tensor in self._distinct.items():
            parts.setdefault(place.part, []).append(tensor)
        return all(len(pieces) > 1 and _all_equal(pieces) for pieces in parts.values())

    def is_varied(self) -> bool:
        """Whether a slice has floats that differ. Only these are never alike by chance."""
        first = next(iter(self.by_rank.values()))
        if not first.meta.dtype.is_floating_point:
            return False
        content, width = first.read(), first.meta.dtype.itemsize
        return not content.startswith(memoryview(content)[width:])

    def _check_shapes(self) -> None:
        name, layout = excerpt(self.name), self.layout
        for rank, tensor in self.by_rank.items():
            found = f"{name} is {_in_words(tensor.meta)} in rank_{rank}"
            if len(tensor.meta.shape) != len(layout.tensor_map):
                raise MergeError(f"{found}, but its tensor map is {list(layout.tensor_map)}.")
            region = layout.region(layout.place_of(rank), self.meta.shape)
            wanted = TensorMeta(self.meta.dtype, tuple(at.stop - at.start for at in region))
            if tensor.meta != wanted:
                raise MergeError(
                    f"{found}, where the strategy and the other slices need {_in_words(wanted)}."
                )
        if layout.shape not in (None, self.meta.shape):
            raise MergeError(
                f"The slices of {name} make up {list(self.meta.shape)}, but the strategy gives it "
                f"the shape {list(layout.shape or ())}."
            )

    def _check_complete(self) -> None:
        layout = self.layout
        if len(self._by_place) == layout.slices:
            return
        holders: dict[Place, list[int]] = {}
        for rank in range(self.stage * layout.ranks, (self.stage + 1) * layout.ranks):
            holders.setdefault(layout.place_of(rank), []).append(rank)
        for place, ranks in holders.items():
            if place not in self._by_place and not layout.is_empty(place):
                raise MergeError(
                    f"A slice of {excerpt(self.name)} is missing. It should be in "
                    f"{'one of ' * (len(ranks) > 1)}{ranks_in_words(ranks)}."
                )


def _all_equal(slices: Iterable[RankTensor]) -> bool:
    first, *others = slices
    return all(first.equals(other) for other in others)


def _in_words(meta: TensorMeta) -> str:
    return f"{dtype_name(meta.dtype)} {list(meta.shape)}"
