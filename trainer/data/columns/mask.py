"""A mask as the target: a class for each pixel."""

from collections.abc import Hashable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from pydantic import Field, model_validator

from trainer.data.cells import Indices, Mask
from trainer.data.columns.base import LabelEncoder
from trainer.data.formats.pictures.decode import PictureError, Pixels
from trainer.data.formats.pictures.mask_values import (
    NEGATIVE,
    Mode,
    channels_of,
    name_of,
    read_mask,
)
from trainer.schema.data.masks import MOST_MASK_CLASSES
from trainer.signature import OWN_MASK, SIZE, UNLABELLED, Inputs, MaskStyle, Target
from trainer.wording import listing

NEAR = 24
"""Values whose channels differ by no more than this are one class, where masks are blurred."""

_UNKNOWN = -1
_MOST_FAR = 0.3
"""The share of a blurred mask that may be unlike every class."""
_EDGE_PIXELS = 5


class MaskLabel(LabelEncoder):
    """The classes that a mask's values stand for. The target is their numbers."""

    type: Literal["segmentation"] = "segmentation"
    column: str | None = None
    """Of the masks' paths, if they were listed in a table."""
    classes: list[str] = Field(min_length=2, max_length=MOST_MASK_CLASSES)
    values: list[Annotated[list[int], Field(min_length=1)]]
    """Of each class. A prediction has the first."""
    rest: int | None = None
    """The class of any other value."""
    ignored: list[int] = Field(default_factory=list)
    background: int | None = None
    mode: Mode = "L"
    palette: list[int] = Field(default_factory=list, max_length=256)
    """The colour of each index, if the values are indices."""
    blurred: bool = False
    """Whether the masks have blends of their classes, from JPEG or smoothed edges."""

    @model_validator(mode="after")
    def _values_for_each(self) -> Self:
        named = [at for at in (self.rest, self.background) if at is not None]
        if len(self.values) != len(self.classes) or not {*named} <= {*range(len(self.classes))}:
            raise ValueError("there must be values for each class")
        return self

    @property
    def extra_fields(self) -> tuple[str, ...]:
        return SIZE, OWN_MASK

    def classes_in(self, path: Path) -> Pixels:
        """Decode a mask to the class of each pixel."""
        colours, places = read_mask(path)
        values = colours.values(self.palette)
        known = {value: at for at, own in enumerate(self.values) for value in own}
        known |= dict.fromkeys(self.ignored, UNLABELLED)
        other = _UNKNOWN if self.rest is None else self.rest
        classes = np.array([known.get(value, other) for value in values.tolist()])
        classes[values == NEGATIVE] = UNLABELLED
        if (classes != _UNKNOWN).all():
            return np.asarray(classes.astype(np.uint8)[places])
        if (self.blurred or colours.lossy) and are_far_apart(list(known)):
            return _nearest_classes(values, places, known)
        unknown = listing([name_of(value) for value in values[classes == _UNKNOWN]], most=5)
        raise PictureError(
            f"The mask has values that are no class: {unknown}. The classes' are "
            f"{listing([name_of(value) for own in self.values for value in own])}. For a new run, "
            "data.classes and data.ignore_index say what each stands for."
        )

    def target(self, inputs: Inputs) -> Target:
        firsts = [own[0] for own in self.values]
        pixels = channels_of(firsts).tolist() if self.mode == "RGB" else firsts
        palette = channels_of(self.palette).ravel().tolist()
        style = MaskStyle(self.mode, pixels, palette, self.background)
        return Target(self.type, shape=inputs.shape[1:], classes=self.classes, masks=style)

    def describe(self) -> str:
        ignored = f"; no label: {listing([*map(name_of, self.ignored)])}" if self.ignored else ""
        return f"masks ({len(self.classes):,} classes: {listing(self.classes)}{ignored})"

    def show(self, target: NDArray[Any]) -> str:
        return listing([self.classes[at] for at in np.unique(target) if at != UNLABELLED])

    def output_names(self) -> list[Hashable]:
        return [(self.type, name) for name in self.classes]


def gaps_between(values: Indices | list[int], others: Indices | list[int]) -> Indices:
    """For each pair, the largest difference of a channel."""
    return np.asarray(np.abs(channels_of(values)[:, None] - channels_of(others)).max(axis=2))


def are_far_apart(values: list[int]) -> bool:
    """Whether noise would not turn one into another."""
    return int((gaps_between(values, values) <= NEAR).sum()) == len(values)


def unlike_neighbours(pixels: NDArray[Any], by: int = 0) -> Mask:
    """Mark the pixels that differ by more than `by` from one above, below or beside them."""
    found = np.zeros(pixels.shape, np.bool_)
    for own, marks in ((pixels, found), (pixels.T, found.T)):
        differ = np.abs(own[1:] - own[:-1]) > by if by else own[1:] != own[:-1]
        marks[1:] |= differ
        marks[:-1] |= differ
    return found


def _nearest_classes(values: Indices, places: NDArray[Any], known: dict[int, int]) -> Pixels:
    """Give each pixel of a blurred mask the class whose value is nearest."""
    gaps = gaps_between(values, list(known))
    if (gaps.min(axis=1) > 2 * NEAR)[places].mean() > _MOST_FAR:
        named = listing([*map(name_of, known)])
        raise PictureError(f"Much of the mask is unlike every class's value: {named}.")
    nearest = gaps.argmin(axis=1).astype(np.uint8)[places]
    if len(known) > 2:
        # A blend of 0 and 255 looks like 128, so at an edge only the classes around it may win.
        edge = unlike_neighbours(nearest)
        own, least, chosen = places[edge], np.full(edge.sum(), np.inf), nearest[edge]
        for at in np.unique(nearest):
            inside = Image.fromarray(((nearest == at) & ~edge).astype(np.uint8))
            is_around = np.asarray(inside.filter(ImageFilter.MaxFilter(_EDGE_PIXELS)))[edge] > 0
            better = is_around & (gaps[own, at] < least)
            least[better], chosen[better] = gaps[own[better], at], at
        nearest[edge] = chosen
    return np.asarray(np.array(list(known.values()), np.uint8)[nearest])
