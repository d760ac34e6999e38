"""Axes: a range, round ticks, and where a value lies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from trainer.report.values import abridged, number, scientific

_LOG_BEYOND_RATIO = 12
_ABRIDGED_BELOW = 1e9
"""Few would read a loss of 1P as 1e15."""


@dataclass(frozen=True)
class ChartAxis:
    """A range of values, with the ticks to label."""

    low: float
    high: float
    ticks: Sequence[tuple[float, str]]
    log: bool = False

    def place(self, value: float) -> float:
        """Map a value to 0 at `low` and 1 at `high`. On a log axis, these two are exponents."""
        return ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)


def linear(low: float, high: float, margin: float = 0.0, whole: bool = False) -> ChartAxis:
    """Make a linear axis with round ticks, which are integers if `whole`."""
    if high - low <= max(abs(low), abs(high)) * 1e-12 + 1e-300:
        reach = abs(low) / 10 if abs(low) > 1e-290 else 1.0
        low, high = low - reach * bool(low), high + reach
    pad = (high - low) * margin
    low, high = (max(low - pad, 0) if low >= 0 else low - pad), high + pad
    rough = (high - low) / 6
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    gap = max(gap, 1) if whole else gap
    values = [n * gap for n in range(math.ceil(low / gap), math.floor(high / gap + 1e-9) + 1)]
    largest = max(abs(low), abs(high))
    digits = max(math.ceil(math.log10(largest / gap)) + 1, 4)
    spell = number if largest < 1e4 else abridged if largest < _ABRIDGED_BELOW else scientific
    return ChartAxis(low, high, [(value, spell(value, digits)) for value in values])


def logarithmic(low: float, high: float, margin: float = 0.04) -> ChartAxis:
    start, end = math.log10(low), math.log10(high)
    pad = (end - start) * margin or 0.5
    start, end = start - pad, min(end + pad, 301)
    factors = (1, 2, 5) if end - start < 2.2 else (1, 3) if end - start < 3.2 else (1,)
    stride = math.ceil((end - start) / 6)
    powers = [n for n in range(max(math.floor(start), -320), math.ceil(end)) if n % stride == 0]
    values = [factor * 10.0**power for power in powers for factor in factors]
    spell = abridged if high < _ABRIDGED_BELOW else scientific
    ticks = [(value, spell(value)) for value in values if start <= math.log10(value) <= end]
    return ChartAxis(start, end, ticks, log=True)


def fitted(values: Sequence[float], may_be_log: bool = True) -> ChartAxis:
    """Make an axis for `values`: logarithmic if a linear one would flatten most of them."""
    low, high = min(values, default=0), max(values, default=1)
    if may_be_log and low > 0 and high > _LOG_BEYOND_RATIO * low:
        return logarithmic(low, high)
    return linear(low, high, margin=0.05)


def categorical(names: Sequence[str], most_ticks: int) -> ChartAxis:
    ticks = list(enumerate(names))[:: math.ceil(len(names) / most_ticks)]
    return ChartAxis(-0.5, len(names) - 0.5, ticks)
