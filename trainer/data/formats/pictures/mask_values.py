"""From a mask's file to the value of each pixel.

A *value* is a grey level or a palette's index, or else `COLOUR` plus a colour's 24 bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from trainer.data.cells import Indices
from trainer.data.formats.pictures.decode import PictureError, read_upright

COLOUR = 1 << 24
NEGATIVE = -1
"""Stands for every negative value, which is never a class."""
WHITE = 255

Mode = Literal["1", "L", "I;16", "P", "RGB"]
"""How a mask is stored, as Pillow names it."""

_GREY = 0x010101
_DEEPEST = 65_535


@dataclass(frozen=True)
class MaskColours:
    """The different colours of a mask, and how its file stores them."""

    colours: Indices
    """Each as a value."""
    mode: Mode
    lossy: bool
    indices: Indices | None = None
    """Of each colour in the `palette`."""
    palette: tuple[int, ...] = ()

    def values(self, palette: Sequence[int]) -> Indices:
        """The colours as values, which under the training masks' `palette` are its indices."""
        if not palette or self.mode not in ("P", "RGB"):
            return self.colours
        index_of = {colour: at for at, colour in reversed(list(enumerate(palette)))}
        found = [index_of.get(colour, colour) for colour in self.colours.tolist()]
        if self.indices is None:
            return np.array(found)
        own = np.array([*palette, NEGATIVE])[self.indices.clip(max=len(palette))]
        # A palette may give several indices one colour.
        return np.where(own == self.colours, self.indices, found)


def read_mask(path: Path) -> tuple[MaskColours, NDArray[Any]]:
    """Decode a mask to its colours and, for each pixel, the number of its colour among them."""
    with read_upright(path) as picture:
        lossy = picture.format in ("JPEG", "MPO", "AVIF")
        if picture.mode == "P":
            indices, places = _distinct(np.asarray(picture))
            entries = np.zeros((256, 3), np.uint8)
            stored = np.reshape(picture.getpalette() or [], (-1, 3))
            entries[: len(stored)] = stored
            colours = as_values(_packed(entries))
            palette = tuple(colours[: len(stored)].tolist())
            return MaskColours(colours[indices], "P", lossy, indices, palette), places
        if picture.mode.startswith(("I", "F")):
            levels, places = _distinct(np.asarray(picture))
            return MaskColours(_whole(levels), "I;16", lossy), places
        if picture.mode in ("1", "L"):
            levels, places = _distinct(np.asarray(picture.convert("L")))
            mode: Mode = "1" if picture.mode == "1" else "L"
            return MaskColours(levels.astype(np.int64), mode, lossy), places
        colours, places = _distinct(_visible_colours(picture))
        mode = "L" if picture.mode == "LA" else "RGB"
        return MaskColours(as_values(colours), mode, lossy), places


def as_values(colours: NDArray[Any]) -> Indices:
    """Convert colours of 24 bits to values, so that a grey is the same in every mode."""
    colours = colours.astype(np.int64)
    return np.asarray(np.where(colours % _GREY == 0, colours // _GREY, COLOUR + colours))


def channels_of(values: Sequence[int] | Indices) -> Indices:
    """The red, green and blue of each value."""
    column = np.asarray(values, np.int64)[:, None]
    return np.where(column >= COLOUR, (column >> (16, 8, 0)) & 255, column)


def value_of(given: int | str) -> int:
    """Parse a number, or a colour such as `#ff0000`."""
    return given if isinstance(given, int) else int(as_values(np.array(int(given[1:], 16))))


def name_of(value: int) -> str:
    return f"#{value - COLOUR:06x}" if value >= COLOUR else str(value)


def _packed(pixels: NDArray[np.uint8]) -> NDArray[np.int32]:
    red, green, blue = (pixels[..., channel].astype(np.int32) for channel in range(3))
    return red << 16 | green << 8 | blue


def _visible_colours(picture: Image.Image) -> NDArray[np.int32]:
    """Each pixel's colour. What is transparent is black, and black drawn on it is white."""
    pixels = np.asarray(picture.convert("RGBA"))
    colours, alpha = _packed(pixels), pixels[..., 3]
    if alpha.min() == alpha.max():
        return colours
    drawn = alpha > alpha.max() // 2
    return np.where(drawn, colours if colours[drawn].any() else np.int32(WHITE * _GREY), 0)


def _whole(levels: NDArray[Any]) -> Indices:
    if (wrong := ~(np.floor(levels) == levels) | (levels > _DEEPEST)).any():
        reason = f"A mask holds whole numbers up to {_DEEPEST:,}, and this one has"
        raise PictureError(f"{reason} {levels[wrong][0]:g}.")
    return levels.clip(min=NEGATIVE if levels.dtype.kind != "u" else 0).astype(np.int64)


def _distinct(pixels: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """As `np.unique` with its inverse, but sorting only the first pixel of each run."""
    flat = pixels.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    distinct, which = np.unique(flat[starts], return_inverse=True)
    which = which.astype(np.min_scalar_type(len(distinct)))
    return distinct, which.repeat(np.diff(starts, append=len(flat))).reshape(pixels.shape)
