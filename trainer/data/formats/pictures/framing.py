"""Resizing and centre cropping as a pretrained model's image processor does them."""

import math

from PIL import Image
from pydantic import Field

from trainer.data.saved import Saved

_MOST_SCALED_PIXELS = 2**24


class Framing(Saved):
    """How a picture comes to the model's size: it is scaled, and its centre is cut out."""

    share: float = Field(default=1.0, gt=0, le=1)
    """Of the scaled picture's side, what the crop keeps. timm calls it `crop_pct`."""
    keeps_aspect: bool = False
    """Whether the shorter side is scaled to size, and not each. It is for square crops."""
    resample: Image.Resampling = Image.Resampling.BILINEAR
    rounds: bool = False
    """Whether an odd margin is halved by rounding, as in timm. transformers rounds down."""

    def scaled_side(self, side: int) -> int:
        """The length to scale to, for a crop of `side`."""
        return math.floor(side / self.share)

    def apply(self, picture: Image.Image, height: int, width: int) -> Image.Image:
        wide, high = self.scaled_side(width), self.scaled_side(height)
        if self.keeps_aspect:
            wide, high = (int(high * side / min(picture.size)) for side in picture.size)
        left, top = (
            round(margin / 2) if self.rounds else margin // 2
            for margin in (wide - width, high - height)
        )
        if wide * high <= _MOST_SCALED_PIXELS:
            scaled = picture.resize((wide, high), self.resample)
            return scaled.crop((left, top, left + width, top + height))
        # A thin strip would grow without bound. Scaling only its centre differs by rounding.
        x, y = picture.width / wide, picture.height / high
        right, bottom = (
            min((left + width) * x, picture.width),
            min((top + height) * y, picture.height),
        )
        return picture.resize((width, height), self.resample, (left * x, top * y, right, bottom))

    def describe(self) -> list[str]:
        crop = "cropped to the central square" if self.keeps_aspect else "cropped to the centre"
        if self.share < 1:
            return [f"{crop} ({self.share:.0%} of a side)"]
        return [crop] if self.keeps_aspect else []
