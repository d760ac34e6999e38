"""Samples an array, to check that later arrays have the unit and range of the training ones."""

import math
from collections.abc import Iterator

import numpy as np

from trainer.data import cache
from trainer.data.cells import Floats, Indices, evenly
from trainer.data.columns.array import ArraysFeatures
from trainer.data.formats.stored_array import StoredArray
from trainer.data.statistics.drift import ValueProfile, refuse_drift
from trainer.data.statistics.peaks import (
    MOST_EXAMPLES,
    PEAKS,
    distinct_values,
    fit_peaks,
    peaks_mismatch,
)

MOST_COLUMNS = 256
"""A longer last axis is not looked at index by index."""
_MOST_EACH = 4096


def with_profiles(features: ArraysFeatures, array: StoredArray, rows: Indices) -> ArraysFeatures:
    """Profile large examples whole, and columns that may each have their own unit apart."""
    large = math.prod(features.shape) >= PEAKS
    apart = features.shape[-1] <= MOST_COLUMNS and (len(features.mean) > 1 or not large)
    peaks = fit_peaks(map(distinct_values, some_examples(array, rows))) if large else None
    columns = (
        list(map(ValueProfile.fit, some_columns(array, rows, features.shape[-1]))) if apart else []
    )
    return features.model_copy(update={"peaks": peaks, "columns": columns})


def check_array_drift(
    array: StoredArray, rows: Indices, features: ArraysFeatures, allowed: bool, notices: list[str]
) -> None:
    """Refuse examples that are unlike the training ones, unless that is `allowed`."""
    if features.peaks:
        examples = map(distinct_values, some_examples(array, rows))
        if mismatch := peaks_mismatch(features.peaks, examples, lenient=False):
            return refuse_drift(str(array), mismatch, allowed, notices)
    if features.columns:
        columns = zip(features.columns, some_columns(array, rows, features.shape[-1]), strict=True)
        for at, (profile, values) in enumerate(columns):
            if profile and (mismatch := profile.mismatch(values)):
                subject = f"{array}, index {at} of the last axis"
                return refuse_drift(subject, mismatch, allowed, notices)
    return None


def some_examples(array: StoredArray, rows: Indices, most: int = MOST_EXAMPLES) -> Iterator[Floats]:
    """Evenly spaced examples, flattened."""
    size = math.prod(array.shape[1:])
    for block in cache.in_blocks(evenly(cache.sample_of(rows, size), most), 8 * size):
        yield from np.asarray(array.read(block), np.float64).reshape(len(block), size)


def some_columns(array: StoredArray, rows: Indices, width: int) -> Floats:
    """A row of values for each index of the last axis, or with a `width` of 1 for the whole."""
    steps = np.arange(math.prod(array.shape[1:]) // width)
    steps = evenly(steps, _MOST_EACH // min(len(rows), MOST_EXAMPLES))
    examples = some_examples(array, rows, _MOST_EACH // len(steps))
    return np.concatenate([example.reshape(-1, width)[steps] for example in examples]).T
