"""Lays each mask over its upright picture, though it may have another size or orientation."""

from pathlib import Path

import numpy as np
from PIL import Image

from trainer.data.cells import Indices
from trainer.data.formats.pictures.decode import (
    PictureError,
    Pixels,
    read_header,
    read_orientation,
)
from trainer.data.formats.pictures.mask_pairs import MaskedPictures
from trainer.wording import counted, listing, printable

Size = tuple[int, int]
"""Height and width."""

_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_FIRST_SIDEWAYS = 5


class MaskPlacer:
    """Knows from the files' headers what each mask needs, and refuses those that fit no way.

    A mask may have been drawn on a photo as it is stored, before its EXIF turns it. The shape shows
    that, and where it cannot, the other masks' shapes do.
    """

    def __init__(self, pairs: MaskedPictures, notices: list[str]) -> None:
        self._pairs, rows = pairs, pairs.with_mask
        sizes = map(tuple, pairs.survey(rows)[:, 1:].tolist())
        self._sizes: dict[int, Size] = dict(zip(rows.tolist(), sizes, strict=True))
        found = dict(zip(self._sizes, pairs.read_masks(self._compare, rows), strict=True))
        shown = {as_stored for _, as_stored, _ in found.values()} - {None}
        self._turns = {
            row: turn
            for row, (turn, as_stored, _) in found.items()
            if turn and (shown == {True} if as_stored is None else as_stored)
        }
        unclear = [row for row, (turn, told, _) in found.items() if turn and told is None]
        remarks = {
            "turned as the picture's EXIF says": list(self._turns),
            "taken as upright, though the picture's EXIF turns it": unclear * (len(shown) != 1),
            "resized to the picture": [row for row, (*_, differs) in found.items() if differs],
        }
        for what, own in remarks.items():
            if own:
                names = listing(pairs.names(np.array(own)), most=3)
                notices.append(f"{pairs.path}: {counted(len(own), 'mask')} {what}: {names}.")

    def sizes(self, rows: Indices) -> Indices:
        return np.array([self._sizes[row] for row in rows.tolist()], np.int64)

    def placed(self, row: int, classes: Pixels) -> Pixels:
        """Turn and resize a mask's classes to its picture."""
        if turn := self._turns.get(row):
            classes = np.asarray(Image.fromarray(classes).transpose(_TO_UPRIGHT[turn]))
        return resized(classes, self._sizes[row])

    def _compare(self, row: int, mask: Path) -> tuple[int, bool | None, bool]:
        """Give the turn that a mask may need, whether its shape says so, and if it is resized."""
        picture, size, own = self._pairs.files[row], self._sizes[row], read_header(mask)[1:3]
        turn = read_orientation(picture)
        turn = turn if turn in _TO_UPRIGHT and read_orientation(mask) == 1 else 0
        stored = size[::-1] if turn >= _FIRST_SIDEWAYS else size
        fits, fits_stored = _has_shape(own, size), _has_shape(own, stored)
        if not (fits or fits_stored):
            raise PictureError(
                f"The mask is {own[0]} high × {own[1]} wide, and {printable(str(picture))} is "
                f"{size[0]} × {size[1]}. A mask needs its picture's proportions."
            )
        return turn, None if fits == fits_stored else fits_stored, own not in (size, stored)


def _has_shape(one: Size, other: Size) -> bool:
    """Whether two sizes have the same proportions, but for the rounding of the smaller."""
    (height, width), (high, wide) = sorted([one, other])
    return abs(height * wide - width * high) <= max(high, wide)


def resized(classes: Pixels, size: Size) -> Pixels:
    return np.asarray(Image.fromarray(classes).resize(size[::-1], Image.Resampling.NEAREST))
