"""Keeps far values from flattening the rest of a column when it is standardized."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]


def without_outliers(ordered: Floats) -> Floats:
    """Drops values more than five spans from the bulk, which is all but 1% at each end."""
    # If the bulk is one value, as in a sparse column, the distinct values show what is usual.
    for distinct in (False, True):
        sample = np.unique(ordered) if distinct else ordered
        trim = max(1, len(sample) // 100)
        if len(sample) >= 2 * trim + 3 and (span := sample[-1 - trim] - sample[trim]) > 0:
            low, high = sample[trim] - 5 * span, sample[-1 - trim] + 5 * span
            return ordered.compress((ordered >= low) & (ordered <= high))
    return ordered
