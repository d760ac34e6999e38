"""Pictures of more than 8 bits a channel, which Pillow's own conversion would clip or cut."""

import re
import sys
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile
from pydantic import model_validator

from trainer.data.saved import Saved

Depth = Literal["bytes", "integers", "floats"]

_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]|LA;16B")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_GREY_LEVELS = {"L;2": 4, "L;4": 16}
_WHITE_IS_ZERO = 0

Range = tuple[float, float]


class Levels(Saved):
    """The values that are black and white in pictures of more than 8 bits."""

    integers: Range = (0.0, 65_535.0)
    floats: Range = (0.0, 1.0)

    @model_validator(mode="after")
    def _rising(self) -> Self:
        if any(black >= white for black, white in (self.integers, self.floats)):
            raise ValueError("black must be less than white")
        return self

    def of(self, depth: str) -> Range:
        return self.floats if depth == "floats" else self.integers


WHOLE_RANGES = Levels()


def depth_of(picture: ImageFile.ImageFile) -> Depth:
    """Tell how a picture stores its values. It must not be loaded yet."""
    if picture.mode == "F":
        return "floats"
    deep = picture.mode.startswith("I") or _DEEP_COLOUR.fullmatch(_layout(picture))
    return "integers" if deep else "bytes"


def widen_transparent_grey(picture: ImageFile.ImageFile) -> None:
    """Scale the transparent grey of a 2- or 4-bit picture to 8 bits, as Pillow does its pixels."""
    if (count := _GREY_LEVELS.get(_layout(picture))) and "transparency" in picture.info:
        picture.info["transparency"] = picture.info["transparency"] % count * (255 // (count - 1))


def is_inverted(picture: ImageFile.ImageFile) -> bool:
    """Whether it is a 16-bit TIFF whose zero is white, which Pillow reads as black."""
    tags = getattr(picture, "tag_v2", {})
    meaning = tags.get(ExifTags.Base.PhotometricInterpretation)
    return picture.mode == "I;16" and meaning == _WHITE_IS_ZERO


def select_bytes(picture: ImageFile.ImageFile, low: bool) -> list[int]:
    """Makes a 16-bit colour picture load its high bytes, or the low ones that Pillow drops.

    Gives the channels that will then hold those of red, green and blue.
    """
    layout, channels = _layout(picture), [0, 1, 2]
    if low and layout == "LA;16B":  # four bytes a pixel, as in RGBA
        layout, channels = "RGBA", [1, 1, 1]
    elif low:
        layout = layout[:-1] + _OTHER_ORDER[layout[-1]]
    for at, tile in enumerate(picture.tile):
        if tile.codec_name == "ppm":
            picture.tile[at] = tile._replace(codec_name="raw", args=layout)
        else:
            arguments = (layout, *tile.args[1:]) if isinstance(tile.args, tuple) else layout
            picture.tile[at] = tile._replace(args=arguments)
    return channels


def to_8_bits(
    values: NDArray[np.float32], alpha: NDArray[Any], black: float, white: float
) -> Image.Image:
    """Scale height × width × channels to a picture of 8 bits. NaN is transparent."""
    known = np.isfinite(values)
    scaled = (np.where(known, values, black).clip(black, white) - black) * (255 / (white - black))
    pixels = scaled.round().astype(np.uint8)
    alpha = np.where(known.all(axis=2), alpha, 0).astype(np.uint8)
    if alpha.min() < 255:
        pixels = np.dstack([pixels, alpha])
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _layout(picture: ImageFile.ImageFile) -> str:
    """Pillow's "raw mode": how the file stores a pixel."""
    codec, _, _, arguments = picture.tile[0] if picture.tile else ("", None, 0, "")
    if (codec, arguments) == ("ppm", ("RGB", 65_535)):
        return "RGB;16B"
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)
