"""Tells the folders that are parts of the data, such as `train` and `test_set`, from classes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import Path

from trainer.data.splits import SPLIT_WORDS, TEST, TRAIN, VALID, Item
from trainer.errors import refuse
from trainer.wording import listing

Relative = tuple[str, ...]
"""A picture's path within a folder."""
Subfolders = Mapping[str, Sequence[Relative]]

AS_CLASSES = "If each folder is a class as it stands, set data.layout=classes."

_HELD_OUT = "held out"
"""The validation part or, if there is one already, the test part."""
_WORDS = SPLIT_WORDS | dict.fromkeys(("eval", "evaluation", "holdout", "heldout"), _HELD_OUT)
_FILLER = r"(?:(?:data|set|split|image|img|picture|photo)s?)+"
_PART = re.compile(rf"(?:{_FILLER})?({'|'.join(_WORDS)})(?:{_FILLER})?")
MOST_PARTS = 10
"""More folders than this, side by side, are classes."""


def by_subfolder(pictures: Sequence[Relative]) -> dict[str, list[Relative]]:
    """Group paths by their first folder, which is taken off them."""
    subfolders = defaultdict(list)
    for picture in pictures:
        if len(picture) > 1:
            subfolders[picture[0]].append(picture[1:])
    return dict(subfolders)


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words: `seg_train` and `SegTrain2017` have the same two."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def plainly_named_parts(folder: Path, names: Sequence[str]) -> dict[str, str]:
    """By part, the folder that has just its name. `train` alone may be a class, beside `bus`."""
    found: dict[str, list[str]] = defaultdict(list)
    for name in names:
        if part := SPLIT_WORDS.get(name.lower()):
            found[part].append(name)
    if TRAIN not in found or (len(found) == 1 and len(names) > 1):
        return {}
    return _one_each(folder, found)


def named_parts(folder: Path, subfolders: Subfolders) -> dict[str, str]:
    """By part, the folder that has its name among its words. Empty if the folders are classes."""
    parsed = {name: told for name in subfolders if (told := _part_in(name))}
    inner = {name: by_subfolder(subfolders[name]).keys() for name in parsed}
    # `bullet_train` and `test_tube` are classes: neither their other words nor their folders agree.
    if not any(
        parsed[one][0] != parsed[other][0]
        and (parsed[one][1] == parsed[other][1] or inner[one] & inner[other])
        for one, other in combinations(parsed, 2)
    ):
        return plainly_named_parts(folder, list(subfolders))
    found: dict[str, list[str]] = defaultdict(list)
    for name, (part, _) in parsed.items():
        found[part].append(name)
    parts = _one_each(
        folder,
        {
            part: [name for name in names if name.lower() in _WORDS] or names
            for part, names in found.items()
        },
    )
    return as_splits(parts)


def as_splits(parts: dict[str, Item]) -> dict[str, Item]:
    """Give a part that is just called held out its split."""
    if _HELD_OUT in parts:
        parts.setdefault(TEST if VALID in parts else VALID, parts.pop(_HELD_OUT))
    return parts


def parts_within_classes(subfolders: Subfolders) -> dict[str, list[Relative]]:
    """By part, the pictures of `cat/train`, `cat/test`, `dog/train`. Empty for another layout."""
    parts: dict[str, list[Relative]] = defaultdict(list)
    for name, pictures in subfolders.items():
        inner = by_subfolder(pictures)
        names = named_parts(Path(name), inner) if len(subfolders) > 1 else {}
        if TRAIN not in names:
            return {}
        for part, own in names.items():
            parts[part] += [(name, own, *picture) for picture in inner[own]]
    return dict(parts)


def refuse_unclear_classes(folder: Path, subfolders: Subfolders, key: str) -> None:
    """Refuses folders that are as likely to hold the classes as to be them."""
    nested = {
        name: inner
        for name, pictures in subfolders.items()
        if min(map(len, pictures)) > 1 and (inner := set(by_subfolder(pictures)))
    }
    if not nested or not 1 < len(subfolders) <= MOST_PARTS:
        return
    fullest = max(nested, key=lambda name: len(nested[name]))
    for name in [fullest, *(name for name in nested if _part_in(name) == (TRAIN, ()))]:
        classes = nested[name]
        alike = any(len(own & classes) > 1 for other, own in nested.items() if other != name)
        if alike or (len(classes) > 1 and _part_in(name) == (TRAIN, ())):
            raise refuse(
                key,
                f"The classes of {folder} may be its folders ({listing(list(subfolders))}) or the "
                f"folders within them ({listing(sorted(classes))}). If those are the classes, name "
                f"the parts with data.path, data.valid and data.test. {AS_CLASSES}",
            )


def part_of(folder: Relative) -> str | None:
    """The part that the outermost of these folders to have a part's name stands for."""
    return next((told[0] for name in folder if (told := _part_in(name))), None)


def _part_in(name: str) -> tuple[str, tuple[str, ...]] | None:
    """The part that a name tells, and its other words apart from the likes of `set`."""
    words = [word for word in words_of(name) if not re.fullmatch(_FILLER, word)]
    found = [match for match in map(_PART.fullmatch, words) if match]
    if len(found) != 1:
        return None
    return _WORDS[found[0][1]], tuple(word for word in words if word != found[0][0])


def _one_each(folder: Path, found: Mapping[str, Sequence[str]]) -> dict[str, str]:
    for alike in found.values():
        if len(alike) > 1:
            raise refuse(
                str(folder),
                f"{listing(alike)} stand for the same part. Keep one, or name the parts with "
                f"data.path, data.valid and data.test. {AS_CLASSES}",
            )
    return {part: name for part, (name,) in found.items()}
