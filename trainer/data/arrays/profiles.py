"""Checks that later arrays have the unit and range of the training arrays."""

import math
from collections.abc import Iterator

import numpy as np

from trainer.data import cache
from trainer.data.arrays.features import ArraysFeatures
from trainer.data.arrays.scaling import example_shape
from trainer.data.drift import Profile, refuse_drift
from trainer.data.peaks import MOST_EXAMPLES, PEAKS, distinct_values, fit_peaks, peaks_mismatch
from trainer.data.stored_array import StoredArray
from trainer.data.table.cells import Floats, Indices, evenly

_MOST_COLUMNS = 256
_MOST_EACH = 4096
"""Values of one column."""


def with_profiles(features: ArraysFeatures, array: StoredArray, rows: Indices) -> ArraysFeatures:
    """Large examples are profiled whole, and columns that may each have their own unit apart."""
    large = math.prod(features.shape) >= PEAKS
    apart = features.shape[-1] <= _MOST_COLUMNS and (len(features.mean) > 1 or not large)
    peaks = fit_peaks(map(distinct_values, _examples(array, rows))) if large else None
    columns = list(map(Profile.fit, _columns(array, rows))) if apart else []
    return features.model_copy(update={"peaks": peaks, "columns": columns})


def check_drift(
    array: StoredArray, rows: Indices, features: ArraysFeatures, allowed: bool, notices: list[str]
) -> None:
    """Refuses examples of the right shape that are unlike the training ones, unless `allowed`."""
    if features.peaks:
        examples = map(distinct_values, _examples(array, rows))
        if mismatch := peaks_mismatch(features.peaks, examples, lenient=False):
            return refuse_drift(str(array), mismatch, allowed, notices)
    if features.columns:
        columns = zip(features.columns, _columns(array, rows), strict=True)
        for at, (profile, values) in enumerate(columns):
            if profile and (mismatch := profile.mismatch(values)):
                subject = f"{array}, index {at} of the last axis"
                return refuse_drift(subject, mismatch, allowed, notices)
    return None


def _examples(array: StoredArray, rows: Indices, most: int = MOST_EXAMPLES) -> Iterator[Floats]:
    size = math.prod(example_shape(array))
    for block in cache.in_blocks(evenly(cache.sample_of(rows, size), most), 8 * size):
        yield from np.asarray(array.read(block), np.float64).reshape(len(block), size)


def _columns(array: StoredArray, rows: Indices) -> Floats:
    """A sample of the values at each index of the last axis."""
    *others, width = example_shape(array)
    steps = evenly(np.arange(math.prod(others)), _MOST_EACH // min(len(rows), MOST_EXAMPLES))
    examples = _examples(array, rows, _MOST_EACH // len(steps))
    return np.concatenate([example.reshape(-1, width)[steps] for example in examples]).T
