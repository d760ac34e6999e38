"""Keeps far values from flattening the rest of a column when it is standardized."""

import numpy as np

from trainer.data.cells import Floats

_INTERVALS = 32
_GAPS = 8
_WORTHWHILE_GAIN = 4
_NINES = [-round(10**digits - last, 2) for digits in range(2, 10) for last in (1, 0.1, 0.01)]


def fit_codes_below(values: Floats) -> float | None:
    """The bound below which a number of nines, such as -9999, can only stand for "missing"."""
    others = values[~np.isnan(values) & ~np.isin(values, _NINES)]
    if not len(others) or not (span := np.ptp(others)):
        return None
    return 0.0 if others.min() >= 0 else float(others.min() - span)


def codes_under(below: float | None) -> list[float]:
    """The numbers that `without_codes` replaces."""
    return [float(code) for code in _NINES if below is not None and code < below]


def without_codes(values: Floats, below: float | None) -> Floats:
    """Replace the numbers of nines that lie under `below` by NaN."""
    if below is None or not (low := values < below).any():
        return values
    return np.where(low & np.isin(values, _NINES), np.nan, values)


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


def shortened_gaps(ordered: Floats) -> tuple[Floats, Floats] | None:
    """Knots of a rising line that shortens the long gaps between values: `x`, and its place.

    It lets values that lie close together be told apart, whatever share of the others is far
    away, as a code such as 9999 is. None if the values need no such line.
    """
    distinct = np.unique(ordered)
    if len(distinct) < 3:
        return None
    even = np.unique(np.linspace(0, len(distinct) - 1, _INTERVALS + 1).round().astype(np.int64))
    widths = np.diff(distinct[even])
    # About the width of the central half, if the values were all as close as the closest quarter.
    longest = max(2, len(widths) / 2) * np.quantile(widths, 0.25, method="lower")
    gaps = np.diff(distinct)
    wide = np.argsort(-gaps, kind="stable")[:_GAPS]
    wide = wide[gaps[wide] > longest]
    knots = distinct[np.unique(np.concatenate([even, wide, wide + 1]))]
    knots = np.concatenate([[knots[0] - longest], knots, [knots[-1] + longest]])
    places = np.concatenate([[0], np.diff(knots).clip(max=longest).cumsum()])
    gain = spread(ordered) / spread(np.interp(ordered, knots, places))
    return (knots, places) if gain >= _WORTHWHILE_GAIN else None


def spread(values: Floats) -> float:
    """The deviation, but at least a sixth of the range: a tiny one would magnify rare values."""
    return max(float(values.std()), float(np.ptp(values)) / 6)
