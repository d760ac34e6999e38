"""Tells codes from numbers, in a column whose cells are mostly numerals."""

import re

import numpy as np

from trainer.data.cells import Column
from trainer.data.parsing.categories import count_values
from trainer.data.parsing.numbers import has_value, like_numbers

_FEW_VALUES = 20
_SOME_VALUES = 100
_FEWEST_ROWS = 3
_FEWEST_CODES = 5
PADDED = r"0\d+"


def are_codes(column: Column) -> bool:
    """Whether the numerals are codes. If not, a cell that is no number is a mistake."""
    sample = column.sample()
    present, numeric = has_value(sample), like_numbers(sample)
    if not (other := present & ~numeric).any():
        return _differ_by_padding(sample)
    if other.sum() >= numeric.sum():  # measurements with a unit, such as `39.1 mm`
        return False
    others, numerals = (count_values(sample, np.flatnonzero(rows)) for rows in (other, numeric))
    share = others.total() / present.sum()
    # Many different ones of letters and digits, such as tickets. `12 kg` is a measurement.
    lettered = [text for text in others if re.search(r"[^\W\d]", text) and re.search(r"\d", text)]
    if share >= 0.02 and len(lettered) >= _FEWEST_CODES and not _share_a_unit(lettered):
        return True
    whole = all(re.fullmatch(r"-?\d+(\.0*)?", text) for text in numerals)
    if not whole or others.total() < _FEWEST_ROWS:
        return False
    # Levels with an open end, such as `50plus`. Among many levels, a mere word may mean "missing".
    if len(numerals) <= _FEW_VALUES:
        return bool(share >= 0.01)
    ends = len(others) < _FEWEST_CODES and all(re.search(r"\d", text) for text in others)
    return bool(len(numerals) <= _SOME_VALUES and share >= 0.05 and ends)


def _differ_by_padding(column: Column) -> bool:
    """Whether `007` and `7` both occur, among few enough values to be categories."""
    if not column.matches(PADDED).any():
        return False
    texts = count_values(column, np.flatnonzero(has_value(column)))
    if len(texts) > _SOME_VALUES or not all(map(str.isdecimal, texts)):
        return False
    return len({text.lstrip("0") for text in texts}) < len(texts)


def _share_a_unit(texts: list[str]) -> bool:
    units = {re.sub(r"^[-+<>~≤≥]? ?[\d.,]+ ?", "", text) for text in texts}
    return len(units) <= 2 and not any(re.search(r"\d", unit) for unit in units)
