"""Fits and applies the scaling of arrays a block at a time, so that they need not fit in memory."""

import math
from collections.abc import Iterator
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.cells import Floats, Indices
from trainer.data.columns.array import ArraysFeatures
from trainer.data.columns.array_profiles import MOST_COLUMNS, some_columns, with_profiles
from trainer.data.columns.number import NumberEncoder
from trainer.data.formats.stored_array import StoredArray
from trainer.data.parsing.numbers import LARGEST
from trainer.data.statistics.outliers import fit_codes_below, without_codes
from trainer.errors import refuse
from trainer.wording import counted, listing

_MOST_SCALES = 2**16
_FLATTENED = 4
"""A scale this many times that of the usual values is set by the far ones."""


def example_shape(array: StoredArray) -> list[int]:
    return list(array.shape[1:]) or [1]


def fit_array(
    array: StoredArray,
    rows: Indices,
    normalize: bool | Literal["last_axis"],
    keep_integers: bool,
    names: tuple[str, str | None],
    notices: list[str],
) -> ArraysFeatures:
    """Fit the scaling of `rows`. `names` are those of the arrays of inputs and of labels."""
    shape, dtype = example_shape(array), array.dtype
    plain = ArraysFeatures(
        shape=shape, mean=[0], scale=None, inputs_name=names[0], label_name=names[1]
    )
    # Smaller integers are pixels or sound, and float32 holds them exactly.
    if keep_integers and not normalize and dtype.kind in "iu" and dtype.itemsize >= 4:
        return plain.model_copy(update={"dtype": "int32" if dtype.name == "int32" else "int64"})
    mean, scale = _measure(array, rows, normalize, notices)
    codes_below, encoders = _fit_far_values(array, rows, scale, notices)
    fitted = {"mean": mean, "scale": scale, "codes_below": codes_below, "encoders": encoders}
    return with_profiles(plain.model_copy(update=fitted), array, rows)


def _measure(
    array: StoredArray, rows: Indices, normalize: bool | Literal["last_axis"], notices: list[str]
) -> tuple[list[float], list[float] | None]:
    """The means, and the scales if any are wanted."""
    shape = example_shape(array)
    apart = (len(shape) == 1 or normalize == "last_axis") and shape[-1] <= _MOST_SCALES
    width = shape[-1] if apart else 1
    sample = cache.sample_of(rows, math.prod(shape))

    def blocks() -> Iterator[Floats]:
        return (values.reshape(-1, width) for _, values in _blocks(array, sample))

    count, total, squares = np.zeros((3, width))
    lowest, highest = np.full((2, width), np.nan)
    for values in blocks():
        lowest = np.fmin(lowest, np.fmin.reduce(values))
        highest = np.fmax(highest, np.fmax.reduce(values))
        count += (~np.isnan(values)).sum(axis=0)
        total += np.nansum(values, axis=0)
    mean = total / np.maximum(count, 1)
    for values in blocks():
        squares += np.nansum((values - mean) ** 2, axis=0)
    scale = np.sqrt(squares / np.maximum(count, 1))
    if missing := 1 - count.sum() / (len(sample) * math.prod(shape)):
        share = f"{100 * missing:.2g}%" if missing < 0.1 else f"{missing:.0%}"
        notices.append(f"{array}: {share} of the training values are NaN, and read as the mean.")
    # A constant's deviation is the rounding of its mean, which must not be magnified.
    scale = np.where((lowest < highest) & (scale > 0), scale, 1)
    return mean.tolist(), scale.tolist() if normalize else None


def _fit_far_values(
    array: StoredArray, rows: Indices, scale: list[float] | None, notices: list[str]
) -> tuple[list[float | None], dict[int, NumberEncoder]]:
    """The `codes_below` and `encoders` of `ArraysFeatures`, by the rules of a table's columns."""
    if scale is None or len(scale) > MOST_COLUMNS:
        return [], {}
    whole = len(scale) == 1 and math.prod(array.shape[1:]) > 1
    encoders = {}
    columns = some_columns(array, rows, len(scale))
    codes_below = list(map(fit_codes_below, columns))
    for at, (written, below) in enumerate(zip(columns, codes_below, strict=True)):
        if below is None:
            continue
        values = without_codes(written, below)
        coded = np.isnan(values).sum() > np.isnan(written).sum()
        encoder = NumberEncoder.fit(str(at), values, normalize=True)
        flattened = np.ptp(encoder.bounds or 0) > 0 and scale[at] > _FLATTENED * encoder.scale
        # In a sound or a picture, the rare far values may be all that matters.
        if coded or (not whole and (flattened or encoder.knots)):
            encoders[at] = encoder
    if encoders:
        where = "" if len(scale) == 1 else f" at index {listing([*map(str, encoders)])}"
        notices.append(
            f"{array}: some values{where} are far from the others. Codes such as -9999 are read "
            "as the median, and other far values are drawn in."
        )
    return codes_below, encoders


def store_array(array: StoredArray, rows: Indices, features: ArraysFeatures) -> cache.HashedArray:
    """Encode `rows`, into memory or the cache."""
    if (shape := example_shape(array)) != features.shape:
        lone = " A single example needs a first axis of 1." * (list(array.shape) == features.shape)
        reason = f"Its examples have shape {shape}, and the model's have {features.shape}.{lone}"
        raise refuse(str(array), reason)

    def identity() -> object:
        scaling = features.mean, features.scale, features.codes_below, features.encoders
        return array.digest, cache.rows_digest(rows), scaling

    dtype = features.dtype
    blocks = _scaled(array, rows, features) if dtype == "float32" else array.read_as(rows, dtype)
    return cache.store((len(rows), *shape), dtype, blocks, identity)


def _scaled(
    array: StoredArray, rows: Indices, features: ArraysFeatures
) -> Iterator[NDArray[np.float32]]:
    mean, scale = np.array(features.mean), np.array(features.scale or [1.0])
    for block, values in _blocks(array, rows):
        columns = values.reshape(-1, len(mean))
        for at, below in enumerate(features.codes_below):
            columns[:, at] = without_codes(columns[:, at], below)
        apart = {at: each.standardized(columns[:, at]) for at, each in features.encoders.items()}
        np.copyto(values, mean, where=np.isnan(values))
        if features.scale:
            values = (values - mean) / scale
            for at, column in apart.items():
                values.reshape(-1, len(mean))[:, at] = column
            _check_range(array, block, values, "too far from the training values")
        yield values.astype(np.float32)


def _blocks(array: StoredArray, rows: Indices) -> Iterator[tuple[Indices, Floats]]:
    """Read blocks as C-ordered float64, so that sums do not depend on how the array was saved."""
    shape = example_shape(array)
    for block in cache.in_blocks(rows, 8 * math.prod(shape)):
        values = np.array(array.read(block), np.float64, order="C").reshape(-1, *shape)
        _check_range(array, block, values, f"infinite, or beyond {LARGEST:.1e}")
        yield block, values


def _check_range(array: StoredArray, rows: Indices, values: Floats, fault: str) -> None:
    if (bad := np.abs(values) > LARGEST).any():
        row, *rest = map(int, np.unravel_index(bad.argmax(), bad.shape))
        index = [int(rows[row]), *rest][: len(array.shape)]
        more = f" So is at least {counted(int(bad.sum()) - 1, 'other')}." * int(bad.sum() > 1)
        reason = f"The value is {fault}.{more} Correct it, or make it NaN if it is unknown."
        raise refuse(f"{array}, index {index}", reason)
