"""Checks that later arrays have the unit and range of the training arrays."""

import math

from trainer.data.arrays.features import ArraysFeatures
from trainer.data.arrays.samples import MOST_COLUMNS, some_columns, some_examples
from trainer.data.drift import Profile, refuse_drift
from trainer.data.peaks import PEAKS, distinct_values, fit_peaks, peaks_mismatch
from trainer.data.stored_array import StoredArray
from trainer.data.table.cells import Indices


def with_profiles(features: ArraysFeatures, array: StoredArray, rows: Indices) -> ArraysFeatures:
    """Large examples are profiled whole, and columns that may each have their own unit apart."""
    large = math.prod(features.shape) >= PEAKS
    apart = features.shape[-1] <= MOST_COLUMNS and (len(features.mean) > 1 or not large)
    peaks = fit_peaks(map(distinct_values, some_examples(array, rows))) if large else None
    columns = list(map(Profile.fit, some_columns(array, rows, features.shape[-1]))) if apart else []
    return features.model_copy(update={"peaks": peaks, "columns": columns})


def check_drift(
    array: StoredArray, rows: Indices, features: ArraysFeatures, allowed: bool, notices: list[str]
) -> None:
    """Refuses examples of the right shape that are unlike the training ones, unless `allowed`."""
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
