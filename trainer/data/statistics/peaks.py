"""Checks the range of pictures and other large examples by the largest values of each.

A pixel that is dark says nothing about the range, as most pictures have some.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Floats, evenly
from trainer.data.statistics.drift import ValueProfile
from trainer.data.statistics.outliers import without_outliers

PEAKS = 20
"""Taken from each example."""
MOST_EXAMPLES = 512
FEW_EXAMPLES = 5
"""Fewer may all be unusual ones."""
_MOST_VALUES = 2048


def distinct_values(example: NDArray[Any]) -> Floats:
    """Sample an example's different finite values, with its extremes, in ascending order."""
    flat = example.ravel()
    if len(flat) > _MOST_VALUES:
        extremes = np.fmin.reduce(flat), np.fmax.reduce(flat)
        flat = np.append(flat[evenly(np.arange(len(flat)), _MOST_VALUES)], extremes)
    values = np.unique(flat.astype(np.float64))
    return values[np.isfinite(values)]


def fit_peaks(examples: Iterable[Floats]) -> ValueProfile | None:
    """Profile the largest of the `distinct_values` of training examples, in their order."""
    peaks = _peaks(examples)
    # `ValueProfile` leaves the zero out, but without it would take equal peaks for a constant.
    whole, largest = ValueProfile.fit(np.append(peaks, 0)), ValueProfile.fit(peaks[:, -1])
    # Each example's peaks are in order, which must not pass for a series.
    return whole and whole.model_copy(update={"series": bool(largest and largest.series)})


def peaks_mismatch(profile: ValueProfile, examples: Iterable[Floats], lenient: bool) -> str | None:
    """A sentence on how later examples are unlike those of `profile`; None if they are not."""
    peaks = _peaks(examples)
    lenient = lenient or len(peaks) < FEW_EXAMPLES
    # From -1 to 1, half of the peaks are still like those from 0 to 1.
    if profile.low > 0 and 4 * (peaks < 0).sum() > peaks.size:
        peaks = peaks[peaks < 0]
    mismatch = profile.mismatch(np.append(peaks, 0), lenient)
    return mismatch and f"The largest values of each example were compared. {mismatch}"


def _peaks(examples: Iterable[Floats]) -> Floats:
    """A row for each example that is not blank, from the largest quarter of its magnitudes."""
    rows = []
    for distinct in examples:
        usual = without_outliers(distinct)
        if len(values := usual[usual != 0]):
            places = np.linspace(0.75, 1, PEAKS) * (len(values) - 1)
            rows.append(values[np.argsort(np.abs(values))[places.round().astype(np.int64)]])
    return np.array(rows).reshape(-1, PEAKS)
