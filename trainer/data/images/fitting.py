"""Chooses the size of the model's pictures, and measures their pixels."""

import numpy as np

from trainer.data import cache
from trainer.data.images.decode import Pixels, Shape
from trainer.data.table.cells import Indices
from trainer.errors import refuse
from trainer.schema.data.images import ImagesSpec

_LONGEST_AUTO_SIDE = 128
_LEVELS = np.arange(256) / 255
_DECIMALS = 3


def choose_shape(spec: ImagesSpec, found: Indices, notices: list[str]) -> Shape:
    """`found` has the channels, height and width of each training picture."""
    if spec.size == "auto":
        usual = np.sort(found[:, 1:], axis=0)[len(found) // 2]
        scale = min(1, _LONGEST_AUTO_SIDE / usual.max())
        height, width = (max(1, round(side * scale)) for side in usual.tolist())
        if resized := int((found[:, 1:] != (height, width)).any(axis=1).sum()):
            notices.append(
                f"{resized:,} of {len(found):,} training pictures are resized to {height} high × "
                f"{width} wide. data.size sets another size."
            )
    else:
        height, width = spec.size if isinstance(spec.size, list) else (spec.size, spec.size)
    if spec.crop >= min(height, width):
        raise refuse("data.crop", f"It would shift a picture of {height} × {width} out of view.")
    return int(found[:, 0].max()) if spec.channels == "auto" else spec.channels, height, width


def measure_pixels(pictures: Pixels) -> tuple[list[float], list[float]]:
    """Each channel's mean and deviation, on a scale from 0 to 1."""
    counts = np.zeros((pictures.shape[1], len(_LEVELS)), np.int64)
    size = pictures[0].size
    for rows in cache.in_blocks(cache.sample_of(np.arange(len(pictures)), size), 8 * size):
        for tally, values in zip(counts, pictures[rows].swapaxes(0, 1), strict=True):
            tally += np.bincount(values.ravel(), minlength=len(_LEVELS))
    shares = counts / counts.sum(axis=1, keepdims=True)
    mean = (shares * _LEVELS).sum(axis=1)
    deviation = np.sqrt((shares * (_LEVELS - mean[:, None]) ** 2).sum(axis=1)).round(_DECIMALS)
    return mean.round(_DECIMALS).tolist(), np.where(deviation > 0, deviation, 1).tolist()
