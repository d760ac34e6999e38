"""From one picture's file to pixels of the model's size."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, ImageOps, UnidentifiedImageError

from trainer.data.cells import Floats
from trainer.data.formats.pictures.deep import (
    WHOLE_RANGES,
    Depth,
    Levels,
    depth_of,
    is_inverted,
    select_bytes,
    to_8_bits,
    widen_transparent_grey,
)
from trainer.data.formats.pictures.framing import Framing
from trainer.data.memory import room_for
from trainer.data.statistics.peaks import distinct_values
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
_STRETCHED = Framing()
_OPAQUE = np.array(255, np.uint8)
# Memory while decoding: for a pixel of 8 bits, and for each channel of a deeper one.
_BYTES_EACH = 16
_DEEP_BYTES_EACH = 24

Pixels = NDArray[np.uint8]
Shape = tuple[int, int, int]
"""Channels, height and width."""


class PictureError(Exception):
    """A picture cannot be used. The message is a sentence about its file."""


class PictureHeader(NamedTuple):
    """What is known of a picture before it is decoded."""

    channels: int
    height: int
    width: int
    depth: Depth


def read_header(path: Path) -> PictureHeader:
    """The picture's shape once it is upright. No pixel is decoded."""
    with _opened(path) as picture:
        (width, height), depth = picture.size, depth_of(picture)
        # Asked for EXIF that it has not yet met, a PNG would be decoded. A TIFF's size is upright.
        if "exif" in picture.info and picture.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
            width, height = height, width
        grey = picture.mode != "P" and Image.getmodebase(picture.mode) == "L"
        return PictureHeader(1 if grey else 3, height, width, depth)


def read_pixels(
    path: Path, shape: Shape, levels: Levels | None, framing: Framing | None = None
) -> Pixels:
    """Decode a picture to `shape`. Without `levels`, deep pictures span their whole range."""
    with _opened(path) as picture:
        depth = depth_of(picture)
        # A JPEG can be decoded at a half to an eighth of its size, several times as fast.
        if framing is None:  # an image processor does not, and an export must see the same pixels
            picture.draft(None, (2 * max(shape[1:]),) * 2)
        with _room_to_decode(picture):
            if depth == "bytes" or not (levels or picture.mode.startswith(("I", "F"))):
                if levels:
                    widen_transparent_grey(picture)
                return fitted_to(_upright(picture), shape, framing)
            if levels:
                values, alpha = _deep_values(path, picture)
            else:
                values, alpha = np.atleast_3d(np.asarray(_upright(picture), np.float32)), _OPAQUE
            return fitted_to(
                to_8_bits(values, alpha, *(levels or WHOLE_RANGES).of(depth)), shape, framing
            )


def read_distinct_values(path: Path) -> Floats:
    """Sample the values of the visible pixels of a picture of more than 8 bits."""
    with _opened(path) as picture, _room_to_decode(picture):
        values, alpha = _deep_values(path, picture)
        return distinct_values(values[np.broadcast_to(alpha > 0, values.shape[:2])])


@contextmanager
def read_upright(path: Path) -> Iterator[Image.Image]:
    """Decode a picture at its own size, and in its own mode."""
    with _opened(path) as picture, _room_to_decode(picture):
        yield _upright(picture)


def read_orientation(path: Path) -> int:
    """The EXIF orientation, which is 1 for a picture that is stored upright."""
    with _opened(path) as picture:
        exif = picture.getexif() if "exif" in picture.info else {}
        return int(exif.get(ExifTags.Base.Orientation, 1))


def count_colours(path: Path, most: int) -> tuple[tuple[int, int], int | None]:
    """The picture's size, and its number of colours unless there are more than `most`."""
    with (
        warnings.catch_warnings(action="ignore"),
        _opened(path) as picture,
        _room_to_decode(picture),
    ):
        grey = picture.mode.startswith(("I", "F"))
        colours = picture.convert("F" if grey else "RGB").getcolors(most)
        return picture.size, None if colours is None else len(colours)


def _room_to_decode(picture: ImageFile.ImageFile) -> AbstractContextManager[None]:
    each = (
        _BYTES_EACH if depth_of(picture) == "bytes" else _DEEP_BYTES_EACH * len(picture.getbands())
    )
    return room_for(each * picture.width * picture.height)


def _upright(picture: Image.Image) -> Image.Image:
    picture.load()
    ImageOps.exif_transpose(picture, in_place=True)
    return picture


def _deep_values(path: Path, picture: ImageFile.ImageFile) -> tuple[NDArray[np.float32], Pixels]:
    """Decode a deep picture to height × width × channels, and each pixel's opacity."""
    inverted, alpha = is_inverted(picture), _OPAQUE
    if picture.mode.startswith("RGB"):
        with _opened(path) as again:
            upper, lower = select_bytes(picture, low=False), select_bytes(again, low=True)
            high, low = np.asarray(_upright(picture)), np.asarray(_upright(again))
        values = 256 * high[..., upper].astype(np.float32) + low[..., lower]
        alpha = high[..., 3] if picture.mode == "RGBA" else alpha
    else:
        values = np.atleast_3d(np.asarray(_upright(picture), np.float32))
    if "transparency" in picture.info:
        alpha = alpha * (values != picture.info["transparency"]).any(axis=2)
    return 65_535 - values if inverted else values, alpha


def fitted_to(picture: Image.Image, shape: Shape, framing: Framing | None = None) -> Pixels:
    """Resize a picture of 8 bits, and convert it to the channels of `shape`."""
    channels, height, width = shape
    if picture.has_transparency_data:
        backdrop = Image.new("RGBA", picture.size, _BACKDROP)
        picture = Image.alpha_composite(backdrop, picture.convert("RGBA"))
    picture = picture.convert("RGB") if picture.mode != "L" else picture
    picture = (framing or _STRETCHED).apply(picture, height, width)
    pixels = np.asarray(picture.convert("L" if channels == 1 else "RGB"))
    return pixels.reshape(height, width, channels).transpose(2, 0, 1)


@contextmanager
def _opened(path: Path) -> Iterator[ImageFile.ImageFile]:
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
