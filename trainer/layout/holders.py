"""Finds the ranks that hold equal slices, and divides the storing of those among them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from trainer.layout.mesh import Mesh
from trainer.layout.placement import Layout, Placement

Holders = tuple[int, ...]


def tensor_groups(layout: Layout) -> dict[Holders, list[str]]:
    """Map each set of ranks that hold equal slices to the tensors that the slices are of.

    Such a tensor group is compared, copied and stored as one. Every rank finds them in the same
    order.
    """
    found: dict[Holders, list[str]] = defaultdict(list)
    for name, placement in sorted(layout.placements.items()):
        for holders in _holders(placement, layout.mesh):
            found[holders].append(name)
    return dict(sorted(found.items()))


def divide(
    tensors: Mapping[str, tuple[int, int]], ranks: Sequence[int]
) -> dict[int, dict[str, range]]:
    """Assign rows of `tensors`, which gives each one's rows and bytes, evenly to `ranks`.

    They are laid end to end and cut into equal stretches. So no rank is off its part by more than a
    row, and there are fewer new pieces than ranks.
    """
    total = max(sum(size for _, size in tensors.values()), 1)
    parts: dict[int, dict[str, range]] = {rank: {} for rank in ranks}
    position = 0
    for name, (rows, size) in tensors.items():
        row, start = size // max(rows, 1), 0
        if not size:
            parts[ranks[0]][name] = range(rows)
        while size and start < rows:
            index = (position + start * row) * len(ranks) // total
            edge = -(-(index + 1) * total // len(ranks))
            stop = min(-(-(edge - position) // row), rows)
            parts[ranks[index]][name] = range(start, stop)
            start = stop
        position += size
    return parts


@cache
def _holders(placement: Placement, mesh: Mesh) -> list[Holders]:
    if math.prod(placement.shape):
        return [tuple(ranks) for ranks in placement.holders(mesh).values()]
    # A tensor of no values is still to be found in a checkpoint.
    return [(next(r for r in range(mesh.size) if placement.region(mesh, r) is not None),)]
