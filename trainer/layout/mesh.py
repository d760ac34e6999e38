"""Ranks as points of a grid."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal, NamedTuple

Axis = Literal["pipeline", "replicas", "shard", "tensor"]
AXES: tuple[Axis, ...] = ("pipeline", "replicas", "shard", "tensor")
"""From outermost to innermost: neighbouring ranks share a host, and tensor talks the most."""


class Coordinates(NamedTuple):
    pipeline: int
    replicas: int
    shard: int
    tensor: int


@dataclass(frozen=True)
class Mesh:
    """The degree of each kind of parallelism, as a grid of ranks."""

    pipeline: int = 1
    replicas: int = 1
    shard: int = 1
    tensor: int = 1

    @property
    def size(self) -> int:
        return math.prod(self.degree(axis) for axis in AXES)

    @property
    def splits_model(self) -> bool:
        return self.size > self.replicas

    @property
    def batch_parts(self) -> int:
        """How many parts a batch has. Ranks that differ only in pipeline and tensor share one."""
        return self.replicas * self.shard

    def degree(self, axis: Axis) -> int:
        degree: int = getattr(self, axis)
        return degree

    def coordinates(self, rank: int) -> Coordinates:
        rank, tensor = divmod(rank, self.tensor)
        rank, shard = divmod(rank, self.shard)
        return Coordinates(*divmod(rank, self.replicas), shard, tensor)

    def batch_part(self, rank: int) -> int:
        """The part of each batch that `rank` sees."""
        return rank // self.tensor % self.batch_parts

    def groups(self, *axes: Axis) -> list[list[int]]:
        """The sets of ranks that differ only along `axes`."""
        groups = defaultdict(list)
        for rank in range(self.size):
            place = zip(AXES, self.coordinates(rank), strict=True)
            groups[tuple(index for axis, index in place if axis not in axes)].append(rank)
        return list(groups.values())

    def neighbours(self, rank: int, *axes: Axis) -> list[int]:
        """The one of `groups(*axes)` that holds `rank`."""
        ranks = [0]
        for axis, index in zip(AXES, self.coordinates(rank), strict=True):
            indices = range(self.degree(axis)) if axis in axes else [index]
            ranks = [outer * self.degree(axis) + inner for outer in ranks for inner in indices]
        return ranks
