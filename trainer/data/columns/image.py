"""Pictures as inputs: their size, and the statistics of their pixels."""

from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from trainer.data import cache
from trainer.data.cells import Indices
from trainer.data.columns.base import Features
from trainer.data.formats.pictures.decode import Pixels, Shape
from trainer.data.formats.pictures.deep import WHOLE_RANGES, Levels
from trainer.data.formats.pictures.framing import Framing
from trainer.data.statistics.drift import ValueProfile
from trainer.errors import refuse
from trainer.schema.data import DataSpec, ImagesSpec
from trainer.schema.data.images import MAX_SIDE
from trainer.signature import ImageInputs

_LONGEST_AUTO_SIDE = 128
_LEVELS = np.arange(256) / 255
_DECIMALS = 3


class ImagesFeatures(Features):
    """The size that pictures are decoded to, and the statistics by which the model scales them."""

    type: Literal["images"] = "images"
    height: int = Field(ge=1, le=MAX_SIDE)
    width: int = Field(ge=1, le=MAX_SIDE)
    mean: list[float]
    deviation: list[Annotated[float, Field(gt=0)]]
    crop: int = 0
    flip: bool = False
    column: str | None = None
    """Of the paths, if the pictures were listed in a table."""
    levels: Levels | None = None
    """None reads over the whole ranges, and a transparent grey in 8 bits only."""
    peaks: ValueProfile | None = None
    """Of the training pictures' brightest pixels."""
    framing: Framing | None = None
    """A pretrained model's. None stretches, and may decode a large JPEG at a part of its size."""

    @model_validator(mode="after")
    def _grey_or_colour(self) -> Self:
        if (len(self.mean), len(self.deviation)) not in ((1, 1), (3, 3)):
            raise ValueError("there must be a mean and a deviation for 1 or 3 channels")
        return self

    @property
    def inputs(self) -> ImageInputs:
        shape = (len(self.mean), self.height, self.width)
        return ImageInputs(shape, tuple(self.mean), tuple(self.deviation), self.crop, self.flip)

    def describe(self) -> list[str]:
        facts = [
            "grey" if len(self.mean) == 1 else "colour",
            f"{self.height} high × {self.width} wide",
            *(self.framing.describe() if self.framing else ()),
        ]
        for depth in ("integers", "floats"):
            if self.levels and self.levels.of(depth) != WHOLE_RANGES.of(depth):
                black, white = self.levels.of(depth)
                facts.append(f"{depth} from {black:g} (black) to {white:g} (white)")
        if self.crop:
            facts.append(f"shifted by up to {self.crop}")
        if self.flip:
            facts.append("mirrored at random")
        return [f"pictures: {', '.join(facts)}"]

    def inherit(self, earlier: Self, spec: DataSpec) -> Self:
        assert isinstance(spec, ImagesSpec)
        if spec.channels not in ("auto", len(earlier.mean)):
            return self
        own = {"crop", "flip", "column", "peaks"}
        own |= set() if spec.size == "auto" else {"height", "width"}
        own |= set() if spec.size == spec.resize == "auto" else {"framing"}
        # Black and white carry over only from one set of dim or shifted pictures to another.
        own |= {"levels"} if {earlier.levels, self.levels} & {None, WHOLE_RANGES} else set()
        return earlier.model_copy(update={name: getattr(self, name) for name in own})


def choose_shape(spec: ImagesSpec, found: Indices, notices: list[str]) -> Shape:
    """Choose the size to decode to. `found` has the channels, height and width of each picture."""
    if spec.size == "auto":
        height, width = choose_size(found, _LONGEST_AUTO_SIDE, notices)
    else:
        height, width = spec.size if isinstance(spec.size, list) else (spec.size, spec.size)
    check_crop(spec.crop, height, width)
    return int(found[:, 0].max()) if spec.channels == "auto" else spec.channels, height, width


def choose_size(found: Indices, longest: int, notices: list[str]) -> tuple[int, int]:
    """Settle `data.size=auto` on the `usual_size`, and say how many pictures that resizes."""
    height, width = usual_size(found, longest)
    if resized := int((found[:, 1:] != (height, width)).any(axis=1).sum()):
        notices.append(
            f"{resized:,} of {len(found):,} training pictures are resized to {height} high × "
            f"{width} wide. data.size sets another size."
        )
    return height, width


def check_crop(crop: int, height: int, width: int) -> None:
    if crop >= min(height, width):
        raise refuse("data.crop", f"It would shift a picture of {height} × {width} out of view.")


def usual_size(found: Indices, longest: int) -> tuple[int, int]:
    """The pictures' median height and width, scaled down so that neither exceeds `longest`."""
    usual = np.sort(found[:, 1:], axis=0)[len(found) // 2]
    scale = min(1, longest / usual.max())
    height, width = (max(1, round(side * scale)) for side in usual.tolist())
    return height, width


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
