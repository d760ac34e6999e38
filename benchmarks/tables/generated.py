"""Tables drawn from a seed, each with one trait that is hard for a neural network."""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.random import Generator
from numpy.typing import NDArray

LABEL = "label"


def _frame(values: NDArray[np.float64], labels: NDArray[np.generic]) -> pd.DataFrame:
    return pd.DataFrame(values).add_prefix("x").assign(**{LABEL: labels})


def _classes(random: Generator, logits: NDArray[np.float64]) -> NDArray[np.str_]:
    """Draw each row's class from the softmax of its logits."""
    return np.array(list("abcdefgh"))[(logits + random.gumbel(size=logits.shape)).argmax(axis=1)]


def noise_columns(random: Generator) -> pd.DataFrame:
    """Friedman's first function of 5 columns, among 45 that say nothing."""
    x = random.uniform(size=(2500, 50)).round(3)
    a, b, c, d, e = x[:, random.permutation(50)[:5]].T
    y = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return _frame(x, (y + random.normal(size=len(x))).round(3))


def sharp_interactions(random: Generator) -> pd.DataFrame:
    """A sum of rules, each on thresholds of two or three of 12 columns."""
    x = random.normal(size=(4000, 12)).round(3)
    y = random.normal(scale=0.5, size=len(x))
    for size in (2, 2, 2, 3, 3, 3):
        columns = random.permutation(8)[:size]
        sides = (x[:, columns] - random.normal(scale=0.5, size=size)) * random.choice([-1, 1], size)
        y += random.choice([-1, 1]) * random.uniform(1, 3) * (sides > 0).all(axis=1)
    return _frame(x, y.round(3))


def few_rows(random: Generator) -> pd.DataFrame:
    """200 rows of skewed numbers, a category and missing cells."""
    x = random.normal(size=(200, 10))
    group = random.integers(4, size=len(x))
    logit = 1.5 * x[:, 0] - x[:, 1] + 2 * (x[:, 2] > 0.5) + x[:, 3] * x[:, 4] + (group == 1) - 1
    x[:, ::2] = np.exp(x[:, ::2])
    x[random.uniform(size=x.shape) < 0.03] = np.nan
    frame = _frame(x.round(2), _classes(random, np.c_[logit, np.zeros(len(x))]))
    return frame.assign(group=np.array(["north", "east", "south", "west"])[group])


def many_columns(random: Generator) -> pd.DataFrame:
    """500 correlated columns, of which 12 decide the class."""
    x = random.normal(size=(1500, 500))
    x += 0.5 * random.normal(size=(len(x), 20))[:, random.integers(20, size=500)]
    used = x[:, random.permutation(500)[:12]]
    logit = used[:, :8] @ random.uniform(0.3, 1, 8) + used[:, 8] * used[:, 9]
    logit += 2 * (used[:, 10] > 0.3) - np.abs(used[:, 11])
    return _frame(x.round(1), _classes(random, np.c_[logit, np.zeros(len(x))]))


def coarse_repeats(random: Generator) -> pd.DataFrame:
    """Six rounded measurements of 400 cases. Most are recorded several times, a few unalike."""
    hidden = random.normal(size=(400, 6)) + 0.6 * random.normal(size=(400, 1))
    steps = np.array([2, 15, 10, 0.5, 1, 6])
    x = (hidden * [12, 18, 14, 1.5, 0.6, 8] / steps).round() * steps + [40, 115, 75, 8, 98, 74]
    risk = 2 * (x[:, 1] > 125) + 2.5 * (x[:, 3] > 8.5) + (x[:, 4] > 98) + 0.4 * hidden[:, 0]
    logits = np.c_[1.5 - risk, np.full(len(x), 0.3), risk - 3]
    cases = random.choice(len(x), 1000, p=random.dirichlet(np.full(len(x), 1.5)))
    kept = random.uniform(size=len(cases)) < 0.8
    labels = np.where(kept, _classes(random, logits)[cases], _classes(random, logits[cases]))
    return _frame(x[cases], labels)


GENERATED: dict[str, tuple[Callable[[Generator], pd.DataFrame], bool]] = {
    "coarse_repeats": (coarse_repeats, False),
    "few_rows": (few_rows, False),
    "many_columns": (many_columns, False),
    "noise_columns": (noise_columns, True),
    "sharp_interactions": (sharp_interactions, True),
}
"""By name: what draws the table, and whether its label is a number."""
