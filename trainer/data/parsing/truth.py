"""Reads a column's text as yes and no."""

import numpy as np

from trainer.data.cells import MISSING, Column, Floats
from trainer.data.spelling import value_key

_PAIRS = [
    ("false", "true"),
    ("no", "yes"),
    ("f", "t"),
    ("n", "y"),
    ("0", "1"),
    # What a spreadsheet writes in German, French, Spanish and Dutch.
    ("falsch", "wahr"),
    ("faux", "vrai"),
    ("falso", "verdadero"),
    ("onwaar", "waar"),
]
_VALUES = {word: float(value) for pair in _PAIRS for value, word in enumerate(pair)}
_MOST_SPELLINGS = 32


def is_boolean(column: Column) -> bool:
    """Whether the column holds both answers, and nothing else."""
    if len(column.sample().cells.unique()) > _MOST_SPELLINGS:
        return False
    texts = set(column.cells.unique().to_pylist()) - set(MISSING)
    return set(map(_truth, texts)) == {0.0, 1.0}


def share_of_truths(column: Column) -> float:
    """The share of the filled cells that say yes or no, or 1 if there are none."""
    texts, indices = column.take(np.flatnonzero(column.present())).sample().distinct()
    known = np.array([_truth(text) >= 0 for text in texts.to_pylist()])
    return float(known[indices].mean()) if len(indices) else 1.0


def read_truth(column: Column) -> Floats:
    """Parse yes and no as 1 and 0, with NaN for missing cells."""
    texts, indices = column.distinct()
    values = np.array([np.nan if text in MISSING else _truth(text) for text in texts.to_pylist()])
    if (stray := values < 0).any():
        reason = "is none of true, false, yes, no, 1 and 0. Correct it or leave it empty."
        raise column.refuse(stray[indices], reason)
    return values[indices]


def _truth(text: str) -> float:
    return _VALUES.get(value_key(text).casefold(), -1.0)
