"""Which of its holders stores each slice, and which ranks keep copies of it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from trainer.layout.mesh import Mesh
from trainer.layout.placement import Layout, Placement

Holders = tuple[int, ...]


def tensor_groups(layout: Layout) -> dict[Holders, list[str]]:
    """For each set of ranks that hold equal slices, the tensors that those slices are of.

    A lot is what is compared, copied and stored as one. Every rank finds them in the same order.
    """
    found: dict[Holders, list[str]] = defaultdict(list)
    for name, placement in sorted(layout.placements.items()):
        for holders in _holders(placement, layout.mesh):
            found[holders].append(name)
    return dict(sorted(found.items()))


def divide(
    tensors: Mapping[str, tuple[int, int]], ranks: Sequence[int]
) -> dict[int, dict[str, range]]:
    """The rows that each rank takes of `tensors`, which gives each one's rows and bytes.

    They are laid end to end and cut into equal stretches. So no rank is off its share by more
    than a row, and there are fewer new pieces than ranks.
    """
    total = max(sum(size for _, size in tensors.values()), 1)
    shares: dict[int, dict[str, range]] = {rank: {} for rank in ranks}
    position = 0
    for name, (rows, size) in tensors.items():
        row, start = size // max(rows, 1), 0
        if not size:
            shares[ranks[0]][name] = range(rows)
        while size and start < rows:
            index = (position + start * row) * len(ranks) // total
            edge = -(-(index + 1) * total // len(ranks))
            stop = min(-(-(edge - position) // row), rows)
            shares[ranks[index]][name] = range(start, stop)
            start = stop
        position += size
    return shares


@cache
def _holders(placement: Placement, mesh: Mesh) -> list[Holders]:
    if math.prod(placement.shape):
        return [tuple(ranks) for ranks in placement.holders(mesh).values()]
    # A tensor of no values is still to be found in a checkpoint.
    return [(next(r for r in range(mesh.size) if placement.region(mesh, r) is not None),)]
