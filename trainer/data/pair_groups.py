"""Finds the pairs of texts that must stay in one split."""

import numpy as np

from trainer.data.cells import Indices
from trainer.data.copies import has_copies, number_copies

_LARGEST_SHARE = 0.05
_SMALL_GROUP = 2


def group_pairs(first: Indices, second: Indices) -> tuple[Indices, str | None]:
    """Give pairs of numbered texts a number that their group shares, and say what was done.

    Pairs that share a text are one group. Where that chains too many together to hold any out
    fairly, only those with one first text are, or failing that a pair's copies in either order.
    """
    count = len(first)
    same = number_copies([np.minimum(first, second), np.maximum(first, second)], count)
    largest = max(_LARGEST_SHARE * count, _SMALL_GROUP)
    if np.bincount(groups := _components(first, second)).max() <= largest:
        notice = "Pairs that share a text are kept in one split."
        return groups, notice if has_copies(groups) else None
    groups, kept = _components(first, same + first.max() + 1), "pairs with the same first text"
    if np.bincount(groups).max() > largest:
        groups, kept = same, "a pair's copies, in either order,"
    return groups, (
        f"Shared texts link too many pairs to keep each text in one split. Only {kept} stay "
        "together, so the score may be better than on new texts."
    )


def _components(one: Indices, other: Indices) -> Indices:
    """Number the edges between these nodes by the connected part of the graph that they are in."""
    parents = list(range(int(max(one.max(), other.max())) + 1))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = node = parents[parents[node]]
        return node

    for a, b in zip(one.tolist(), other.tolist(), strict=True):
        parents[root(a)] = root(b)
    return number_copies([np.array([root(node) for node in one.tolist()])], len(one))
