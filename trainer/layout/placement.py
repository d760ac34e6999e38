"""How a tensor is cut over a mesh."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache

from trainer.layout.mesh import AXES, Axis, Mesh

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
    """How one tensor is divided among the ranks."""

    shape: tuple[int, ...]
    """Of the whole tensor."""
    cuts: tuple[Cut, ...] = ()
    """Each divides what the ones before it have left."""
    stages: tuple[int, ...] | None = None
    """The pipeline stages that hold it; None for all."""

    def region(self, mesh: Mesh, rank: int) -> Region | None:
        """The part that `rank` holds, which may be empty. None if its stage lacks the tensor."""
        place = mesh.coordinates(rank)
        if self.stages is not None and place.pipeline not in self.stages:
            return None
        region: list[Runs] = [(range(size),) for size in self.shape]
        for cut in self.cuts:
            index, degree = getattr(place, cut.axis), mesh.degree(cut.axis)
            region[cut.dim] = _chunk(region[cut.dim], cut.sections, index, degree)
        return tuple(region)

    def holders(self, mesh: Mesh) -> dict[Region, list[int]]:
        """Map each distinct slice that is not empty to the ranks that hold it."""
        cutting = {cut.axis for cut in self.cuts}
        stages = range(mesh.pipeline) if self.stages is None else self.stages
        per_stage = mesh.size // mesh.pipeline
        holders: dict[Region, list[int]] = {}
        for group in _groups(mesh, tuple(axis for axis in AXES[1:] if axis not in cutting)):
            for stage in stages:
                ranks = [stage * per_stage + rank for rank in group]
                region = self.region(mesh, ranks[0])
                if region is not None and all(shape_of(region)):
                    holders.setdefault(region, []).extend(ranks)
        return holders


@dataclass(frozen=True)
class Layout:
    """The placement of every tensor that a checkpoint holds."""

    mesh: Mesh
    placements: Mapping[str, Placement]
    """By the state's names: every tensor of the whole model, whichever rank holds it."""


def shape_of(region: Region) -> tuple[int, ...]:
    return tuple(sum(map(len, runs)) for runs in region)


@cache
def _groups(mesh: Mesh, axes: tuple[Axis, ...]) -> list[list[int]]:
    """Group the ranks of the first stage that differ only along `axes`."""
    return replace(mesh, pipeline=1).groups(*axes)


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
