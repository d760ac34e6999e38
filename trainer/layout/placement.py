"""How a tensor is cut over a mesh."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from trainer.layout.mesh import Axis, Mesh

Runs = tuple[range, ...]
"""Indices along one dimension of the whole tensor, in the order in which a rank stores them."""
Region = tuple[Runs, ...]
"""A rank's slice: for each dimension, its runs. Nearly always there is one."""


@dataclass(frozen=True)
class Cut:
    """One dimension, divided among the ranks of one axis as `torch.chunk` would."""

    axis: Axis
    dim: int
    sections: int = 1
    """Equal stretches that are each divided, as the three of a fused query, key and value."""


@dataclass(frozen=True)
class Placement:
    shape: tuple[int, ...]
    """Of the whole tensor."""
    cuts: tuple[Cut, ...] = ()
    """Each divides what the ones before it have left."""
    stages: tuple[int, ...] | None = None
    """The pipeline stages that hold it; None for all."""

    def region(self, mesh: Mesh, rank: int) -> Region | None:
        """None if the rank's stage does not hold the tensor. A region may be empty."""
        place = mesh.coordinates(rank)
        if self.stages is not None and place.pipeline not in self.stages:
            return None
        region: list[Runs] = [(range(size),) for size in self.shape]
        for cut in self.cuts:
            index, degree = getattr(place, cut.axis), mesh.degree(cut.axis)
            region[cut.dim] = _chunk(region[cut.dim], cut.sections, index, degree)
        return tuple(region)

    def holders(self, mesh: Mesh) -> dict[Region, list[int]]:
        """Each distinct slice that is not empty, with the ranks that hold it."""
        holders = defaultdict(list)
        for rank in range(mesh.size):
            region = self.region(mesh, rank)
            if region is not None and math.prod(shape_of(region)):
                holders[region].append(rank)
        return dict(holders)


@dataclass(frozen=True)
class Layout:
    """A whole `TrainState` over a mesh."""

    mesh: Mesh
    placements: Mapping[str, Placement]
    """By the state's names: every tensor of the whole model, whichever rank holds it."""


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in region)


def _chunk(runs: Runs, sections: int, index: int, degree: int) -> Runs:
    section = sum(map(len, runs)) // sections
    size = -(-section // degree)
    start, stop = (min(edge * size, section) for edge in (index, index + 1))
    return tuple(
        piece
        for number in range(sections)
        for piece in _between(runs, number * section + start, number * section + stop)
    )


def _between(runs: Runs, start: int, stop: int) -> list[range]:
    """The indices from position `start` to `stop` of the runs, laid end to end."""
    pieces = []
    for run in runs:
        if piece := run[max(start, 0) : max(stop, 0)]:
            pieces.append(piece)
        start, stop = start - len(run), stop - len(run)
    return pieces
