"""Recognizes pictures that come with masks, whose folders would pass for classes."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trainer.data.formats.pictures.decode import PictureError, count_colours
from trainer.data.formats.pictures.layout import (
    AS_CLASSES,
    MOST_PARTS,
    Relative,
    by_subfolder,
    words_of,
)
from trainer.errors import refuse
from trainer.wording import printable

TO_SEGMENT = "To learn to predict masks, set task=segmentation."

_TARGETS = (
    "mask|label|annotation|gt|gtfine|ground ?truth|truth|seg|segmentation|trimap|target|depth|matte"
)
_TARGET_WORD = re.compile(rf"\b(?:{_TARGETS})s?\b")
_TARGET_WITHIN = re.compile(r"mask|label|annot|target|truth")
TARGET_ENDING = re.compile(rf"(?i)[-_. ](?:{_TARGETS})s?(?:[-_]\d+)?$")
_INPUT_WORD = re.compile(r"\b(?:image|img|input|photo|picture|frame|rgb|original|raw)s?\b")
_MOST_MASK_COLOURS = 32
_PAIRS_OPENED = 3


def find_masks(folder: Path, pictures: Sequence[Relative]) -> tuple[Path, Path] | None:
    """Find a folder of pictures and the folder of masks beside it, or a picture and its mask."""
    return _in_folders(folder, pictures) or _among_pictures(folder, pictures)


def names_masks(name: str) -> bool:
    """Whether a folder or a column is named as masks are."""
    words = " ".join(words_of(name))
    return bool(_TARGET_WORD.search(words) or _TARGET_WITHIN.search(words))


def names_inputs(name: str) -> bool:
    """Whether a folder is named as pictures are."""
    return bool(_INPUT_WORD.search(" ".join(words_of(name))))


def refuse_masks(folder: Path, pictures: Sequence[Relative], key: str) -> None:
    """Refuses masks in a folder beside that of their pictures, or named after them."""
    if found := find_masks(folder, pictures):
        inputs, masks = (printable(str(path)) for path in found)
        raise refuse(
            key,
            f"{masks} looks like the mask, or the masks, of {inputs}. {TO_SEGMENT} To classify "
            f"the pictures, leave the masks out. {AS_CLASSES}",
        )


def _in_folders(folder: Path, pictures: Sequence[Relative]) -> tuple[Path, Path] | None:
    subfolders = by_subfolder(pictures)
    words = {name: " ".join(words_of(name)) for name in subfolders if len(subfolders) <= MOST_PARTS}
    for target in (name for name in words if _TARGET_WORD.search(words[name])):
        for other, own in subfolders.items():
            # `mask` and `no_mask` are classes, and so are `seg_train` and `seg_test`.
            if not names_masks(other) and (names_inputs(other) or _pairs(own, subfolders[target])):
                return folder / other, folder / target
    if len(subfolders) == 2:
        for inputs, masks in (subfolders, reversed(subfolders)):
            colours = [
                _mask_colours(folder.joinpath(masks, *mask), folder.joinpath(inputs, *picture))
                for picture, mask in _pairs(subfolders[inputs], subfolders[masks])[:_PAIRS_OPENED]
            ]
            if all(colours) and max(colours, default=0) > 1:
                return folder / inputs, folder / masks
    deeper = (_in_folders(folder / name, own) for name, own in subfolders.items())
    return next(filter(None, deeper), None)


def _pairs(
    pictures: Sequence[Relative], masks: Sequence[Relative]
) -> list[tuple[Relative, Relative]]:
    """Each mask with the picture of its name. Empty unless most masks have one."""
    named = {(*path[:-1], stem_of(path)): path for path in pictures}
    names = ((*path[:-1], TARGET_ENDING.sub("", stem_of(path))) for path in masks)
    pairs = [(named[name], mask) for name, mask in zip(names, masks, strict=True) if name in named]
    return pairs if 2 * len(pairs) > len(masks) else []


def _mask_colours(mask: Path, picture: Path) -> int:
    """Count a mask's colours, if they are few and the picture of its size has many. Otherwise 0."""
    with suppress(PictureError):  # it is refused by name later on
        size, colours = count_colours(mask, _MOST_MASK_COLOURS)
        if colours and count_colours(picture, 2 * _MOST_MASK_COLOURS) == (size, None):
            return colours
    return 0


def _among_pictures(folder: Path, pictures: Sequence[Relative]) -> tuple[Path, Path] | None:
    """Find `a_mask.png` beside `a.png`, if a good part of a folder's pictures are so."""
    folders: dict[Relative, dict[str, Relative]] = defaultdict(dict)
    for path in pictures:
        folders[path[:-1]][stem_of(path)] = path
    for named in folders.values():
        stems = {stem: TARGET_ENDING.sub("", stem) for stem in named}
        masks = [stem for stem, bare in stems.items() if bare != stem and bare in named]
        if 4 * len(masks) >= len(named):
            return folder.joinpath(*named[stems[masks[0]]]), folder.joinpath(*named[masks[0]])
    return None


def stem_of(path: Relative) -> str:
    return path[-1].rpartition(".")[0]
