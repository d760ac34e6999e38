"""Chooses the held-out rows."""

import numpy as np
from numpy.typing import NDArray

from trainer.data.table.cells import Indices
from trainer.errors import refuse


def split_rows(
    strata: Indices, valid: float, test: float, seed: int
) -> tuple[Indices, Indices, Indices]:
    """The training, validation and test rows, each ascending.

    Every stratum is divided in proportion, and keeps at least one row for training. The two
    held-out sets are taken from opposite ends of one order, so neither's size moves the other.
    """
    total = len(strata)
    keys = _random_keys(total, seed)
    shuffled = np.lexsort((keys, strata))
    _, starts, sizes = np.unique(strata[shuffled], return_index=True, return_counts=True)
    rank, size = np.arange(total) - starts.repeat(sizes), sizes.repeat(sizes)
    # Each stratum is spread evenly along the order, less its middle row.
    spread = np.lexsort((keys[shuffled], (rank + 0.5) / size))
    order = shuffled[spread[(rank != size // 2)[spread]]]

    valid_size, test_size = (max(1, round(part * total)) if part else 0 for part in (valid, test))
    if valid_size + test_size > len(order):
        raise refuse(
            "data.valid" if valid else "data.test",
            f"Holding out {valid_size + test_size:,} of {total:,} rows leaves too few to train on: "
            f"at most {len(order):,} can be spared. Lower data.valid or data.test, or add rows.",
        )
    valid_rows, test_rows = order[:valid_size], order[len(order) - test_size :]
    train_rows = np.delete(np.arange(total), np.concatenate([valid_rows, test_rows]))
    return train_rows, np.sort(valid_rows), np.sort(test_rows)


def _random_keys(count: int, seed: int) -> NDArray[np.uint64]:
    """SplitMix64. NumPy's generators may change between versions, and a split must not."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    state ^= state >> np.uint64(31)
    return state
