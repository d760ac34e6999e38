"""Finds the pairs of texts that must stay in one split."""

import numpy as np

from trainer.data.cells import Indices
from trainer.data.copies import connected_parts, has_copies, join_groups, number_copies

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
    if np.bincount(groups := connected_parts(first, second)).max() <= largest:
        notice = "Pairs that share a text are kept in one split."
        return groups, notice if has_copies(groups) else None
    groups, kept = join_groups(first, same), "pairs with the same first text"
    if np.bincount(groups).max() > largest:
        groups, kept = same, "a pair's copies, in either order,"
    return groups, (
        f"Shared texts link too many pairs to keep each text in one split. Only {kept} stay "
        "together, so the score may be better than on new texts."
    )
