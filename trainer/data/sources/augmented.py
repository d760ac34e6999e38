"""Pictures and their masks, moved alike each time that they are trained on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainer.data.sources import Arrays, Rows, Source
from trainer.data.sources.shuffle import hashed
from trainer.signature import INPUTS, TARGET, UNLABELLED, Field

_Pixels = NDArray[np.uint8]
_DRAWS = 7


@dataclass(frozen=True)
class Augmentation:
    """The most by which an example is changed. The keys of `data` with these names explain each."""

    crop: int
    flip: bool
    rotate: float
    zoom: float
    jitter: float

    def apply(self, picture: _Pixels, mask: _Pixels, draws: Sequence[float]) -> None:
        """Change an example in place, by draws from -1 to 1. What comes into view has no label."""
        turn, grow, right, down, mirror, brighten, spread = draws
        height, width = mask.shape
        angle, step = math.radians(turn * self.rotate), (1 + self.zoom) ** grow
        across = -1 if self.flip and mirror < 0 else 1
        cos, sin = step * math.cos(angle), step * math.sin(angle)
        # From a place of the result to the one that it is read from, about the centre.
        matrix: list[float] = []
        for x, y, side, shift in (
            (cos * across, -sin, width, right),
            (sin * across, cos, height, down),
        ):
            matrix += [x, y, side / 2 + round(shift * self.crop) - x * width / 2 - y * height / 2]

        def moved(plane: _Pixels, resample: Image.Resampling, fill: int) -> Image.Image:
            kind = Image.Transform.AFFINE
            return Image.fromarray(plane).transform(
                (width, height), kind, matrix, resample, fillcolor=fill
            )

        mask[:] = np.asarray(moved(mask, Image.Resampling.NEAREST, UNLABELLED))
        mean = picture.mean()
        levels = (np.arange(256) - mean) * (1 + spread * self.jitter) + mean
        levels = (levels * (1 + brighten * self.jitter)).round().clip(0, 255).astype(np.uint8)
        for plane in picture:
            plane[:] = levels[
                np.asarray(moved(plane, Image.Resampling.BILINEAR, int(plane.mean())))
            ]


class AugmentedSource(Source):
    """The examples of another source, each changed in training as its key says."""

    streamed = True

    def __init__(self, source: Source, augmentation: Augmentation) -> None:
        self._source, self._augmentation = source, augmentation
        self.origins, self.files = source.origins, source.files

    @property
    def fields(self) -> Mapping[str, Field]:
        return self._source.fields

    @property
    def arrays(self) -> Arrays:
        """As evaluation sees them. Without the pictures, they cannot be made resident."""
        return {name: array for name, array in self._source.arrays.items() if name != INPUTS}

    def take(self, rows: Rows, keys: NDArray[np.int64] | None = None) -> Arrays:
        taken = self._source.take(rows)
        if keys is None:
            return taken
        pictures, masks = np.array(taken[INPUTS]), np.array(taken[TARGET])
        bits = np.stack([hashed(0, stream, keys) for stream in range(_DRAWS)], axis=1)
        for picture, mask, draws in zip(pictures, masks, (bits / 2**63 - 1).tolist(), strict=True):
            self._augmentation.apply(picture, mask, draws)
        return taken | {INPUTS: pictures, TARGET: masks}
