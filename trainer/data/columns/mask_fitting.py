"""Tells from the training masks which values are classes, which are no label, and which blends."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.cells import Indices
from trainer.data.columns.mask import (
    NEAR,
    MaskLabel,
    are_far_apart,
    gaps_between,
    unlike_neighbours,
)
from trainer.data.formats.pictures.mask_values import (
    COLOUR,
    NEGATIVE,
    WHITE,
    MaskColours,
    Mode,
    as_values,
    channels_of,
    name_of,
    read_mask,
    value_of,
)
from trainer.errors import InputError, refuse
from trainer.schema.data.masks import MOST_MASK_CLASSES, MaskKeys
from trainer.wording import listing, quoted

_KEY = "data.classes"
_EXAMPLE = "as in 'data.classes={background:0,cell:255}'"
_MOST_TALLIED = 1024
_SMALL_INDEX = 32
_LEAST_INSIDE = 0.25
"""The share of a class's pixels that are like their neighbours. Of a blend's, hardly any are."""
_FEWEST_BLENDS = 3
_FEW_VALUES = 16
_LEAST_AREA = 2e-4
_MOST_BLURRED_CLASSES = 24
_NOISE = 6
_MANY_OBJECTS = 8


@dataclass(frozen=True)
class MaskTally:
    """How many pixels of one mask have each of its colours."""

    colours: MaskColours
    counts: Indices
    """Three rows: all pixels, those equal to their neighbours, and those nearly so."""


def tally_mask(path: Path) -> MaskTally:
    colours, places = read_mask(path)
    size = len(colours.colours)
    edge = rough = unlike_neighbours(places)
    if size > _FEWEST_BLENDS:
        channels = np.unique(channels_of(colours.colours).T, axis=0).astype(np.int32)
        rough = reduce(np.logical_or, (unlike_neighbours(c[places], NEAR // 2) for c in channels))
    pixels = np.bincount(places.ravel(), minlength=size)
    inside = (pixels - np.bincount(places[each], minlength=size) for each in (edge, rough))
    kept = np.argsort(-pixels, kind="stable")[:_MOST_TALLIED]
    indices = None if colours.indices is None else colours.indices[kept]
    own = MaskColours(colours.colours[kept], colours.mode, colours.lossy, indices, colours.palette)
    return MaskTally(own, np.stack([pixels, *inside])[:, kept])


class _Totals:
    """The values of all the masks."""

    def __init__(self, tallies: Sequence[MaskTally]) -> None:
        self.stored = [tally.colours for tally in tallies]
        self.palette = _shared_palette(self.stored)
        self.by_mask = [colours.values(self.palette) for colours in self.stored]
        self.pixels, self.solid, self.smooth = Counter[int](), Counter[int](), Counter[int]()
        for values, tally in zip(self.by_mask, tallies, strict=True):
            for total, row in zip(
                (self.pixels, self.solid, self.smooth), tally.counts, strict=True
            ):
                for value, count in zip(values.tolist(), row.tolist(), strict=True):
                    total[value] += count
        self.values = sorted(self.pixels.keys() - {NEGATIVE})

    def parsed(self, given: Any) -> list[int]:
        """The values that a config names. Under a palette, a colour stands for its index."""
        texts = given if isinstance(given, list) else [given]
        by_colour = {colour: at for at, colour in reversed(list(enumerate(self.palette)))}
        return [t if isinstance(t, int) else by_colour.get(value_of(t), value_of(t)) for t in texts]


def fit_masks(tallies: Sequence[MaskTally], spec: MaskKeys, notices: list[str]) -> MaskLabel:
    """Find the classes of the masks, or check those that `data.classes` names."""
    totals = _Totals(tallies)
    solid = _classes_among_blends(totals)
    found = totals.values if solid is None else solid
    named = {name: totals.parsed(v) for name, v in (spec.classes or {}).items() if v != "rest"}
    taken = [value for own in named.values() for value in own]
    if spec.ignore_index != "auto":
        ignored = [] if spec.ignore_index is None else totals.parsed(spec.ignore_index)
    elif WHITE not in taken and solid is None and _is_white_unlabelled(totals, bool(named)):
        ignored = [WHITE]
        notices.append(
            "The masks have 255 beside small indices, so those pixels have no label. If 255 is a "
            "class, set data.ignore_index=null."
        )
    else:
        ignored = []
    others = [value for value in found if value not in {*ignored, *taken}]
    if spec.classes:
        classes, rest = _named_classes(spec, named, others, ignored, totals)
    else:
        _check_found(others, totals, blurred=solid is not None)
        classes, rest = {name_of(value): [value] for value in others}, None
    values = list(classes.values())
    if solid is not None and rest is None:
        notices.append(
            "The masks have blends of their classes, as JPEG or smoothed edges leave. Each pixel "
            f"takes the nearest of: {listing([name_of(own[0]) for own in values])}. data.classes "
            "names other values."
        )
    mode = _mode(totals, [own[0] for own in values])
    return MaskLabel(
        classes=list(classes),
        values=values,
        rest=rest,
        ignored=ignored,
        background=_background(classes, totals),
        mode=mode,
        palette=totals.palette,
        blurred=solid is not None,
    )


def _shared_palette(stored: Sequence[MaskColours]) -> list[int]:
    """The palette, if the masks have one whose indices mean the same in all of them."""
    palettes = {each.palette for each in stored if each.mode == "P"}
    longest = max(palettes, key=len, default=())
    if any(palette != longest[: len(palette)] for palette in palettes):
        return []
    modes = {each.mode for each in stored}
    # An optimizer gives some grey masks a palette, and leaves others as they are.
    is_grey = all(each.colours.max() < COLOUR for each in stored)
    return [] if "RGB" in modes or (len(modes) > 1 and is_grey) else list(longest)


def _classes_among_blends(totals: _Totals) -> list[int] | None:
    """The values that fill areas, if the rest are their blends. None if every value is meant."""
    values, pixels = totals.values, totals.pixels
    thin = [value for value in values if totals.solid[value] < _LEAST_INSIDE * pixels[value]]
    blends = sum(value >= _SMALL_INDEX and value != WHITE for value in thin)
    lossy = any(each.lossy for each in totals.stored)
    many = blends >= max(_FEWEST_BLENDS, len(values) - len(thin))
    if totals.palette or not (lossy or many):
        return None
    left = np.array(sorted(values, key=lambda value: -totals.smooth[value]))
    least, found = _LEAST_AREA * pixels.total(), list[int]()
    for _ in range(2 * _MOST_BLURRED_CLASSES):
        if len(left):
            near = gaps_between(left, left[:1])[:, 0] <= NEAR
            smooth, area = (
                sum(map(t.__getitem__, left[near].tolist())) for t in (totals.smooth, pixels)
            )
            if smooth >= max(least, _LEAST_INSIDE * area):
                found.append(_without_noise(int(left[0])))
            left = left[~near]
    # Thin lines fill no area.
    if len(found) == 1 and found[0] in (0, WHITE) and WHITE - found[0] in pixels:
        found = [0, WHITE]
    is_deliberate = len(found) < 2 and len(values) <= _FEW_VALUES and not lossy
    return None if is_deliberate else sorted(set(found))


def _without_noise(value: int) -> int:
    """JPEG stores pure red as 254, 0, 0."""
    if WHITE < value < COLOUR:
        return value
    own = channels_of([value])[0]
    own = np.where(own <= _NOISE, 0, np.where(own >= WHITE - _NOISE, WHITE, own))
    return int(as_values(own @ (1 << 16, 1 << 8, 1)))


def _is_white_unlabelled(totals: _Totals, has_names: bool) -> bool:
    """Whether 255 stands far beyond the other values, which are at least two small indices."""
    others = [value for value in totals.values if value != WHITE]
    if WHITE not in totals.pixels or len(others) < 2:
        return False
    if others[-1] >= min(WHITE - 1, max(_SMALL_INDEX, 2 * len(others))) and not totals.palette:
        return False
    together = any(WHITE in own and ((own > 0) & (own < WHITE)).any() for own in totals.by_mask)
    if others == [0, 1] and not (together or has_names):
        raise refuse(
            "data.ignore_index",
            "Some masks have 0 and 1, and others 0 and 255. If 1 and 255 mean the same, set "
            "'data.classes={background:0,object:[1,255]}'. If 255 marks pixels with no label, set "
            "data.ignore_index=255, and if it is a class, data.ignore_index=null.",
        )
    return True


def _check_found(values: list[int], totals: _Totals, blurred: bool) -> None:
    def unclear(reason: str) -> InputError:
        return refuse(_KEY, f"{reason} If they are masks, name each class's value, {_EXAMPLE}.")

    many = f"The masks have {len(totals.values):,} or more different values"
    if blurred and any(each.lossy for each in totals.stored) and totals.values[-1] < _SMALL_INDEX:
        raise refuse(_KEY, "JPEG has mixed up the masks' small values. Save the originals as PNG.")
    if blurred and not (2 <= len(values) <= _MOST_BLURRED_CLASSES and are_far_apart(values)):
        raise unclear(f"{many}, as photos or maps of depth do, and no few that fill their areas.")
    if len(values) > MOST_MASK_CLASSES:
        raise unclear(f"{many}; the limit is {MOST_MASK_CLASSES} classes.")
    if len(values) < 2:
        only = f"the value {name_of(values[0])}" if values else "no label"
        raise refuse(
            "data.path", f"Every pixel of the masks has {only}, so there is nothing to learn."
        )
    counts = {len(own) for own in totals.by_mask}
    are_numbered = all(own.max() == len(own) - 1 for own in totals.by_mask)
    if are_numbered and len(counts) > 2 and max(counts) > _MANY_OBJECTS:
        raise refuse(
            _KEY,
            "Each mask counts from 0 up to a number of its own, as if it numbered objects. To "
            "learn where any object is, set 'data.classes={background:0,object:rest}'. If the "
            "numbers are classes, name each there.",
        )


def _named_classes(
    spec: MaskKeys,
    named: dict[str, list[int]],
    others: list[int],
    ignored: list[int],
    totals: _Totals,
) -> tuple[dict[str, list[int]], int | None]:
    """The values of the classes of `data.classes`, and which of them takes the rest."""
    names = list(spec.classes or {})
    given = Counter([*ignored, *(value for own in named.values() for value in own)])
    if twice := [name_of(value) for value, count in given.items() if count > 1]:
        raise refuse(_KEY, f"Each value has one meaning, and {listing(twice)} is given twice.")
    if len(rest := [name for name in names if name not in named]) > 1:
        raise refuse(_KEY, f"Only one class can be the rest, and {listing(rest)} are.")
    if not rest:
        return named, None
    if not others:
        raise refuse(_KEY, f"The masks have no other value, which {quoted(rest[0])} would take.")
    commonest = [max(others, key=totals.pixels.__getitem__)]
    return {name: named.get(name, commonest) for name in names}, names.index(rest[0])


def _background(classes: dict[str, list[int]], totals: _Totals) -> int | None:
    """The class of that name, or else black, unless that is drawn on white."""
    if "background" in (names := [name.casefold() for name in classes]):
        return names.index("background")
    on_white = totals.pixels[WHITE] > 2 * totals.pixels[0]
    firsts = [own[0] for own in classes.values()]
    wanted = WHITE if on_white and WHITE in firsts else 0
    return firsts.index(wanted) if wanted in firsts else None


def _mode(totals: _Totals, written: list[int]) -> Mode:
    """The commonest way in which the masks are stored, of those that can hold these values."""
    if totals.palette and max(written) <= WHITE:
        return "P"
    if max(written) > WHITE:
        return "RGB" if max(written) >= COLOUR else "I;16"
    ((usual, _),) = Counter(each.mode for each in totals.stored).most_common(1)
    return "L" if usual == "P" or (usual == "1" and not {*written} <= {0, WHITE}) else usual
