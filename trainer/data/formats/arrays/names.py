"""Tells inputs from labels, and training from test, by the arrays' names."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath
from typing import Self

from trainer.data.formats.arrays.files import npy_name
from trainer.data.splits import SPLIT_WORDS

_INPUT_WORDS = frozenset(
    {"x", "data", "embeddings", "features", "image", "images", "input", "inputs"}
)
_LABEL_WORDS = frozenset({"y", "label", "labels", "target", "targets"})
_UNNAMED = {"arr_0": "x", "arr_1": "y"}  # as in np.savez(file, x, y)
_PARTS = "|".join(SPLIT_WORDS)
_GLUED = re.compile(rf"\b(?:([xy])({_PARTS})|({_PARTS})([xy]))\b")


@dataclass(frozen=True)
class ArrayName:
    """An array's name, parsed into its split and its other words."""

    part: str | None
    words: tuple[str, ...]
    """Without the one that tells the part."""

    @classmethod
    def of(cls, text: str) -> Self:
        text = re.sub(r"[\W_]+", " ", _UNNAMED.get(text, text).casefold())
        words = _GLUED.sub(r"\1\3 \2\4", text).split()
        part = next((word for word in words if word in SPLIT_WORDS), "")
        return cls(SPLIT_WORDS.get(part), tuple(word for word in words if word != part))


def bare(name: str) -> str:
    """An array's name, from that of its npy file or as it is."""
    return npy_name(PurePath(name).name) or name


def inputs_among(names: Collection[str], wanted: str | None) -> list[str]:
    """The arrays of inputs, of every part: those like `wanted`, or else those with usual names."""
    parsed = {name: ArrayName.of(name).words for name in names}
    if wanted:
        return [name for name in names if parsed[name] == ArrayName.of(bare(wanted)).words]
    others = [name for name in names if not _LABEL_WORDS.intersection(parsed[name])]
    usual = [name for name in others if _INPUT_WORDS.intersection(parsed[name])]
    return [name for name in usual if len(parsed[name]) == 1] or usual or others


def labels_like(names: Collection[str], inputs: str, wanted: str) -> list[str]:
    """The arrays that are named as `wanted` is, for the part that `inputs` belongs to."""
    name = ArrayName(ArrayName.of(inputs).part, ArrayName.of(bare(wanted)).words)
    return [other for other in names if other != inputs and ArrayName.of(other) == name]


def labels_paired(names: Collection[str], inputs: str) -> list[str]:
    """Find the labels named after `inputs`: `y_train` for `X_train`, `a_labels` for `a_images`."""
    own = ArrayName.of(inputs)
    stem = [word for word in own.words if word not in _INPUT_WORDS]

    def pairs(other: ArrayName) -> bool:
        rest = [word for word in other.words if word not in _LABEL_WORDS]
        return other.part == own.part and len(rest) < len(other.words) and rest == stem

    return [other for other in names if other != inputs and pairs(ArrayName.of(other))]


def labels_plain(names: Collection[str], inputs: str) -> list[str]:
    """Find labels called `labels` or `y`, whatever the inputs are called."""
    return [other for word in sorted(_LABEL_WORDS) for other in labels_like(names, inputs, word)]
