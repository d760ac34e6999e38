"""Chooses black and white for deep pictures, and checks the range of later pictures."""

import math
from collections.abc import Sequence

import numpy as np

from trainer.data.cells import Floats, Indices, evenly
from trainer.data.columns.image import ImagesFeatures
from trainer.data.formats.pictures.decode import Pixels
from trainer.data.formats.pictures.deep import WHOLE_RANGES, Depth, Levels, Range
from trainer.data.formats.pictures.files import Pictures
from trainer.data.statistics.drift import ValueProfile
from trainer.data.statistics.outliers import without_outliers
from trainer.data.statistics.peaks import (
    FEW_EXAMPLES,
    MOST_EXAMPLES,
    distinct_values,
    fit_peaks,
    peaks_mismatch,
)

_DEEP: tuple[Depth, ...] = ("integers", "floats")
_MARGIN = 0.1
_MOST_CLIPPED = 0.1


def fit_levels(pictures: Pictures, rows: Indices) -> Levels:
    """Choose black and white from the training pictures. Those of 8 bits are read as they are."""
    depths = pictures.depths(rows)
    ranges: dict[str, Range] = {}
    for depth in _DEEP:
        if len(own := evenly(rows[depths == depth], MOST_EXAMPLES)):
            values = np.unique(np.concatenate(pictures.distinct_values(own)))
            whole, beside_bytes = WHOLE_RANGES.of(depth), bool((depths == "bytes").any())
            ranges[depth] = _range(without_outliers(values), whole, beside_bytes)
    return WHOLE_RANGES.model_copy(update=ranges)


def _range(values: Floats, whole: Range, beside_bytes: bool) -> Range:
    if len(values) == 0:
        return whole
    low, high = float(values[0]), float(values[-1])
    # Over the whole range a picture reads as its 8-bit form does, so that is kept if it will do.
    enough = high > whole[1] / 16 if beside_bytes else high - low > whole[1] / 4
    if (enough and low >= 0 and high <= whole[1]) or low == high == 0:
        return whole
    if 0 <= low <= high / 2:  # up to a power of two, such as 4,095 for a 12-bit sensor
        return 0.0, 2.0 ** math.ceil(math.log2(high + (high > 1))) - (high > 1)
    margin = _MARGIN * (high - low or abs(high))
    return low - margin, high + margin


def fit_profile(pixels: Pixels) -> ValueProfile | None:
    """Profile the brightest pixels of the training pictures."""
    return fit_peaks(_distinct(pixels, np.arange(len(pixels))))


def range_mismatch(
    pictures: Pictures, rows: Indices, pixels: Pixels, features: ImagesFeatures
) -> str | None:
    """A sentence on how the pictures, decoded to `pixels`, have another range than in training."""
    depths = pictures.depths(rows)
    plain = np.flatnonzero(depths == "bytes")
    for depth in _DEEP:
        if len(own := evenly(rows[depths == depth], MOST_EXAMPLES)):
            span = (features.levels or WHOLE_RANGES).of(depth)
            if mismatch := _deep_mismatch(pictures.distinct_values(own), span, features.peaks):
                return mismatch
    # Black and white are beyond doubt in 8 bits, so a few dark pictures are just dark.
    if features.peaks and len(plain) >= FEW_EXAMPLES:
        return peaks_mismatch(features.peaks, _distinct(pixels, plain), lenient=True)
    return None


def _deep_mismatch(
    pictures: Sequence[Floats], span: Range, peaks: ValueProfile | None
) -> str | None:
    black, white = span
    usual = [values for values in map(without_outliers, pictures) if len(values)]
    if not usual:
        return None
    values = np.concatenate(usual)
    found = (
        f"The pictures' values run from {values.min():g} to {values.max():g}, and the model takes "
        f"{black:g} for black and {white:g} for white."
    )
    scaled = [(each - black) * (255 / (white - black)) for each in usual]
    if np.mean([((each < -0.5) | (each > 255.5)).mean() for each in scaled]) > _MOST_CLIPPED:
        return f"{found} What lies beyond would be lost."
    # Rounded as the training pixels were, unless nothing would be left.
    rounded = (np.unique(each.round()) if each.max() >= 1 else each for each in scaled)
    if peaks and peaks_mismatch(peaks, rounded, lenient=True):
        return f"{found} That makes them far darker or lighter than the training pictures."
    return None


def _distinct(pixels: Pixels, places: Indices) -> list[Floats]:
    return [distinct_values(pixels[at]) for at in evenly(places, MOST_EXAMPLES)]
