"""Pairs the pictures below a folder with their masks, by their paths."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple, TypeVar

from trainer.data.formats.pictures.layout import Relative, part_of
from trainer.data.formats.pictures.masks import (
    TARGET_ENDING,
    find_masks,
    names_inputs,
    names_masks,
    stem_of,
)
from trainer.errors import refuse
from trainer.wording import quoted

Pair = tuple[Relative, Relative]
"""A picture and its mask."""

_Start = TypeVar("_Start", str, Relative)

_ANY = "/"
"""In place of a folder's name, as no folder has it."""
_MASK_START = re.compile(r"(?i)(?:mask|label|seg|gt)[-_. ]?\d")


class Sides(NamedTuple):
    """The files below a folder, by their roles."""

    pictures: list[Relative]
    masks: list[Relative]


def divide(folder: Path, files: Sequence[Relative], image: str | None, label: str | None) -> Sides:
    """Tell the pictures from the masks. `image` and `label` name a folder, or end a file's name."""
    found = None if label else find_masks(folder, files)
    twin = found[1].name if found and found[1].is_dir() else None
    # In `seg_data/images`, the first folder holds both kinds.
    shared = len(shared_start([file[:-1] for file in files]))

    def in_mask_folder(file: Relative) -> bool:
        roles = [n for n in file[shared:-1] if n == twin or names_masks(n) or names_inputs(n)]
        inner = roles[-1] if roles else ""
        return bool(roles) and (inner == twin or names_masks(inner))

    def has_mask_name(file: Relative) -> bool:
        return bool(TARGET_ENDING.search(stem_of(file)) or _MASK_START.match(file[-1]))

    usual = {file for file in files if in_mask_folder(file)}
    if len(usual) in (0, len(files)):
        usual = {file for file in files if has_mask_name(file)}
    masks = (
        _named(folder, files, label, "data.label") if label else [f for f in files if f in usual]
    )
    taken = set(masks)
    others = [file for file in files if file not in taken]
    if image:
        return Sides(_named(folder, others, image, "data.image"), masks)
    return Sides([file for file in others if file not in usual] or others, masks)


def _named(folder: Path, files: Sequence[Relative], name: str, key: str) -> list[Relative]:
    name = name.strip("/")
    found = [file for file in files if f"/{name}/" in "/".join(["", *file])]
    found = found or [f for f in files if stem_of(f).endswith(name) or f[-1].endswith(name)]
    if not found:
        reason = (
            f"No picture of {folder} lies in a folder {quoted(name)}, or has a name that ends so."
        )
        raise refuse(key, reason)
    return found


def pair_up(folder: Path, sides: Sides) -> list[Pair]:
    """Give each picture the mask of its name, in its own folder or in a like one, if it has one."""
    pictures, masks = _by_folder(sides.pictures), _by_folder(sides.masks)
    near = defaultdict(list)
    for own in masks:
        for pattern in (own, own[:-1], *_patterns(own)):
            near[pattern].append(own)
    pairs: list[Pair] = []
    for own, files in pictures.items():
        if own in masks:
            places = [own]
        else:
            found = dict.fromkeys(each for key in (own, *_patterns(own)) for each in near[key])
            # Masks that lie among pictures belong to those.
            places = [f for f in found if f not in pictures and part_of(f) in (None, part_of(own))]
        for place in places:
            pairs += _by_name(files, masks[place])
    # `overlays/` may have the pictures' names too.
    if plain := {mask for picture, mask in pairs if _in_inputs(picture)}:
        pairs = [(picture, m) for picture, m in pairs if _in_inputs(picture) or m not in plain]
    _refuse_several(folder, pairs, "the masks", "data.label")
    _refuse_several(
        folder, [(mask, picture) for picture, mask in pairs], "the pictures", "data.image"
    )
    order = {picture: at for at, picture in enumerate(sides.pictures)}
    return sorted(pairs, key=lambda pair: order[pair[0]])


def _by_folder(files: Iterable[Relative]) -> dict[Relative, list[Relative]]:
    folders = defaultdict(list)
    for file in files:
        folders[file[:-1]].append(file)
    return dict(folders)


def _patterns(folder: Relative) -> list[Relative]:
    """The folder's path with each name left open in turn."""
    return [(*folder[:at], _ANY, *folder[at + 1 :]) for at in range(len(folder))]


def _in_inputs(picture: Relative) -> bool:
    return any(map(names_inputs, picture[:-1]))


def _by_name(pictures: Sequence[Relative], masks: Sequence[Relative]) -> list[Pair]:
    """Match by the first spelling of names that gives the most pairs."""
    ours, theirs = ([_folded(file) for file in side] for side in (pictures, masks))
    spellings = (
        (ours, theirs),
        (ours, [TARGET_ENDING.sub("", stem) for stem in theirs]),
        # `a.jpg.png` is the mask of `a.jpg`.
        ([_folded((f"{file[-1]}.",)) for file in pictures], theirs),
        bare := (_without_affixes(ours), _without_affixes(theirs)),
        _without_padding(*bare),
    )

    def matched(names: tuple[list[str], list[str]]) -> list[Pair]:
        named = defaultdict(list)
        for name, mask in zip(names[1], masks, strict=True):
            named[name].append(mask)
        return [(p, m) for name, p in zip(names[0], pictures, strict=True) for m in named[name]]

    return max(map(matched, spellings), key=len)


def _folded(file: Relative) -> str:
    return unicodedata.normalize("NFC", stem_of(file)).casefold()


def shared_start(items: Sequence[_Start]) -> _Start:
    """The letters, or the folders, that all the items begin with."""
    first, last = min(items), max(items)
    same = takewhile(lambda pair: pair[0] == pair[1], zip(first, last, strict=False))
    return first[: len(list(same))]


def _without_affixes(stems: list[str]) -> list[str]:
    """Drop the words that all names begin and end with: `img_7_sat` and `mask7` are both `7`."""
    start = len(re.split(r"\d", shared_start(stems))[0])
    stems = [stem[start:] for stem in stems]
    shared = shared_start([stem[::-1] for stem in stems])[::-1]
    ending = re.search(r"[-_. ]?[^\W\d_].*", shared)
    return [stem.removesuffix(ending[0]) for stem in stems] if ending else stems


def _without_padding(ours: list[str], theirs: list[str]) -> tuple[list[str], list[str]]:
    """Drop leading zeros, so that `007` is `7`, if the two sides then count alike.

    They do not if a side has both `7` and `07`, or if one counts from 0 and the other from 1.
    """
    one, other = ([re.sub(r"(?<!\d)0+(?=\d)", "", n) for n in side] for side in (ours, theirs))
    stay_apart = len({*one}) == len({*ours}) and len({*other}) == len({*theirs})
    is_subset = {*one} <= {*other} or {*other} <= {*one}
    return (one, other) if stay_apart and is_subset else (ours, theirs)


def _refuse_several(folder: Path, pairs: Iterable[Pair], what: str, key: str) -> None:
    seen: dict[Relative, Relative] = {}
    for one, other in pairs:
        if (earlier := seen.setdefault(one, other)) != other:
            first, second, own = (quoted("/".join(file)) for file in (earlier, other, one))
            raise refuse(
                key,
                f"In {folder}, both {first} and {second} go with {own}. Set {key} to the name of "
                f"the folder that holds {what} to use, or to the ending of their names.",
            )
