"""Generated time series, and their files."""

import numpy as np


def write(path, columns):
    """Write columns by name. None and NaN are empty cells."""
    rows = zip(*columns.values(), strict=True)
    cells = (["" if cell is None or cell != cell else str(cell) for cell in row] for row in rows)
    path.write_text("".join(",".join(row) + "\n" for row in [list(columns), *cells]))
    return path


def days(count, first="2023-01-01"):
    return np.datetime64(first) + np.arange(count)


def weekly(count, seed=0):
    """A pattern of 7 steps on a level that wanders, with noise."""
    chance = np.random.default_rng(seed)
    level = 5 + np.cumsum(chance.normal(size=count)) / 20
    pattern = chance.normal(size=7)[np.arange(count) % 7]
    return (level + pattern + chance.normal(size=count) / 5).round(3)


def write_wide(path, count=120):
    return write(path, {"day": days(count), **{n: weekly(count, at) for at, n in enumerate("abc")}})
