"""Moves the rows of a warm start's tensors to where the new run has the same input or output."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    """How one dimension of a source's tensor maps to the new model's."""

    dimension: int
    old_size: int
    places: Tensor
    """For each index in the new model, that in the source. -1 if the source has no such one."""


@dataclass
class Alignment:
    """The dimensions to rearrange in a warm start, and what could not be matched."""

    axes: dict[str, list[Axis]] = field(default_factory=dict)
    """By the name of a tensor."""
    mismatches: list[str] = field(default_factory=list)
    """Sentences on the inputs and outputs that the two runs do not share."""
    unplaced: dict[str, int] = field(default_factory=dict)
    """What has changed its order, with no tensor known to hold it, and how many there are."""

    def add(
        self, name: str, dimension: int, old_size: int, places: list[int | None] | Tensor
    ) -> None:
        if isinstance(places, list):
            places = torch.tensor([-1 if at is None else at for at in places], dtype=torch.int64)
        self.axes.setdefault(name, []).append(Axis(dimension, old_size, places))

    def fits(self, name: str, tensor: Tensor, target: Tensor) -> bool:
        """Whether `tensor` is to be rearranged, and has the shape for that."""
        shape = list(target.shape)
        for axis in self.axes.get(name, ()):
            shape[axis.dimension] = axis.old_size
        return name in self.axes and list(tensor.shape) == shape

    def rearranged(self, name: str, tensor: Tensor, initial: Tensor) -> Tensor:
        """Copy `initial`, and put in each entry that the source's `tensor` has."""
        old, new = ([torch.arange(size) for size in each.shape] for each in (tensor, initial))
        for axis in self.axes[name]:
            (shared,) = torch.nonzero(axis.places >= 0, as_tuple=True)
            new[axis.dimension], old[axis.dimension] = shared, axis.places[shared]
        result = initial.detach().clone()
        result[_grid(new)] = tensor[_grid(old)].to(result.dtype)
        return result


def _grid(indices: list[Tensor]) -> tuple[Tensor, ...]:
    return torch.meshgrid(indices, indexing="ij")
