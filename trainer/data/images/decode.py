"""From one picture's file to pixels of the model's size."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from trainer.wording import printable

MAX_PIXELS = 80_000_000
SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png", ".pnm"}
    | {".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow goes by content, and some of its other formats would start a program.
_FORMATS = ("JPEG", "PNG", "AVIF", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_SIDEWAYS = (5, 6, 7, 8)
# Neither a black nor a white drawing is lost against it.
_BACKDROP = (128, 128, 128, 255)

Pixels = NDArray[np.uint8]
Shape = tuple[int, int, int]
"""Channels, height and width."""


class PictureError(Exception):
    """Its message is a sentence about one file."""


class Header(NamedTuple):
    channels: int
    height: int
    width: int


def read_header(path: Path) -> Header:
    """The picture's shape once it is upright. No pixel is decoded."""
    with _opened(path) as picture:
        width, height = picture.size
        # Asked for EXIF that it has not yet met, a PNG would be decoded. A TIFF's size is upright.
        if "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            width, height = height, width
        grey = picture.mode != "P" and Image.getmodebase(picture.mode) == "L"
        return Header(1 if grey else 3, height, width)


def read_pixels(path: Path, shape: Shape) -> Pixels:
    with _opened(path) as picture:
        # A JPEG can be decoded at a half to an eighth of its size, several times as fast.
        picture.draft(None, (2 * max(shape[1:]),) * 2)
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return fitted_to(picture, shape)


def fitted_to(picture: Image.Image, shape: Shape) -> Pixels:
    channels, height, width = shape
    if picture.mode.startswith(("I", "F")):
        picture = _to_8_bits(picture)
    if picture.has_transparency_data:
        backdrop = Image.new("RGBA", picture.size, _BACKDROP)
        picture = Image.alpha_composite(backdrop, picture.convert("RGBA"))
    picture = picture.convert("RGB") if picture.mode != "L" else picture
    picture = picture.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(picture.convert("L" if channels == 1 else "RGB"))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


def _to_8_bits(picture: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip at 255, and leave a 16-bit picture white."""
    values = np.asarray(picture, np.float32)
    white = 1 if picture.mode == "F" else 65_535
    if not 0 <= values.min() <= values.max() <= white:
        raise PictureError(
            f"Its values run from {values.min():g} to {values.max():g}, outside 0 to {white}, so "
            "black and white are unknown. Save it with 8 or 16 bits, or use data=arrays."
        )
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    too_large = f"The picture has more than {MAX_PIXELS:,} pixels, which is the limit."
    try:
        if not path.is_file():
            raise PictureError("There is no such file.")
        Image.init()
        formats = [name for name in _FORMATS if name in Image.OPEN]
        # Given a path, Pillow maps a raw TIFF, and garbles one that is stored sideways.
        with path.open("rb") as file, Image.open(file, formats=formats) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise PictureError(too_large)
            yield picture
    except PictureError:
        raise
    except Image.DecompressionBombError:
        raise PictureError(too_large) from None
    except UnidentifiedImageError:
        raise PictureError(f"It is not a picture in any of: {', '.join(_FORMATS)}.") from None
    except Exception as error:  # Pillow's decoders raise many kinds on damaged files.
        reason = printable(str(getattr(error, "strerror", None) or error)).rstrip(".")
        raise PictureError(f"The picture cannot be read: {reason}.") from None
