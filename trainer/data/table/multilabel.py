"""A label of any number of classes: columns of yes and no, or one column of lists."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.labels import MAX_CLASSES, ClassLabel
from trainer.data.saved import Saved
from trainer.data.spelling import value_key
from trainer.data.table.categories import commonest_first
from trainer.data.table.cells import MISSING, Column, Mask
from trainer.data.table.truth import read_truth
from trainer.errors import Problems, refuse
from trainer.wording import listing, printable, quoted

MAX_TARGETS = 2**30

_SEPARATORS = ";|,"
_LIST = r"(?s)\[.*\]"
_INTERVAL = r"\[[-+\d.e]+, ?[-+\d.e]+\]"
_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^,\s][^,]*)")


class MultiLabel(Saved):
    type: Literal["multilabel"] = "multilabel"
    columns: list[str] = Field(min_length=1)
    """One for each class, or one that lists an example's classes."""
    classes: list[str] = Field(min_length=2)
    separator: str = ";"
    """Between the classes of a list that has no brackets."""

    @property
    def column(self) -> str:
        return self.columns[0]

    def describe(self) -> str:
        source = printable(self.column) if len(self.columns) == 1 else "a column for each class"
        return f"{source} (any of {len(self.classes):,} classes: {listing(self.classes)})"

    def read_all(self, columns: Sequence[Column]) -> tuple[NDArray[np.uint8], Mask]:
        """Every row's targets, and which rows have a label."""
        rows = len(columns[0].lines)
        if rows * len(self.classes) > MAX_TARGETS:
            raise refuse(
                "data.label",
                f"{rows:,} rows of {len(self.classes):,} classes are more than the limit of "
                f"{MAX_TARGETS:,} targets. Use fewer rows or classes.",
            )
        return self._read_lists(columns[0]) if len(columns) == 1 else _read_flags(columns)

    def _read_lists(self, column: Column) -> tuple[NDArray[np.uint8], Mask]:
        lists, indices = _lists(column, self.separator)
        index = {value_key(name): at for at, name in enumerate(self.classes)}
        targets = np.zeros((len(lists), len(self.classes)), dtype=np.uint8)
        unknown = np.zeros(len(lists), dtype=np.bool_)
        for row, names in enumerate(lists):
            for key in map(value_key, names or []):
                if key in index:
                    targets[row, index[key]] = 1
                else:
                    unknown[row] = True
        if unknown.any():
            reason = f"holds a class that the training data lacks. It has: {listing(self.classes)}."
            raise column.refuse(unknown[indices], reason)
        return targets[indices], np.array([names is not None for names in lists])[indices]


def holds_lists(column: Column) -> bool:
    """Whether the cells are like `["a", "b"]`, and not ranges such as `[0, 5]`."""
    sample = column.sample()
    present = sample.present()
    ranges = sample.matches(_INTERVAL)[present].all()
    return bool(sample.matches(_LIST)[present].all() and not ranges)


def remark_on_joined_classes(label: ClassLabel) -> list[str]:
    """If `a;b` is a class beside `a`, the user may have meant multilabel."""
    classes = set(label.classes)
    for name in label.classes:
        pieces = {piece.strip() for piece in re.split(f"[{_SEPARATORS}]", name)}
        if len(pieces) > 1 and pieces & classes:
            return [f"{quoted(name)} is read as one class. If it is several, set task=multilabel."]
    return []


def fit_multilabel(columns: Sequence[Column], notices: list[str]) -> MultiLabel:
    names = [column.name for column in columns]
    if len(columns) > 1:
        _check_count(names, "data.label names")
        return MultiLabel(columns=names, classes=names)
    (column,) = columns
    separator = next((mark for mark in _SEPARATORS if column.holds(mark)), _SEPARATORS[0])
    lists, indices = _lists(column, separator)
    counts: Counter[str] = Counter()
    for found, rows in zip(lists, np.bincount(indices).tolist(), strict=True):
        counts.update(dict.fromkeys(found or [], rows))
    usual = {value_key(name): name for name in reversed(commonest_first(counts))}
    classes = sorted(usual.values())
    _check_count(classes, f"Column {quoted(column.name)} of {column.path.name} holds")
    if max(len(found or []) for found in lists) < 2:
        notices.append(
            f"No row of column {quoted(column.name)} has more than one class. "
            "The classes of a row are separated by a semicolon, a bar or a comma."
        )
    return MultiLabel(columns=names, classes=classes, separator=separator)


def _check_count(classes: list[str], subject: str) -> None:
    if not 2 <= len(classes) <= MAX_CLASSES:
        found = f"{len(classes):,} ({listing(classes)})" if classes else "none"
        reason = f"multilabel needs from 2 to {MAX_CLASSES:,} classes. {subject} {found}."
        raise refuse("data.label", reason)


def _read_flags(columns: Sequence[Column]) -> tuple[NDArray[np.uint8], Mask]:
    targets = np.zeros((len(columns[0].lines), len(columns)), dtype=np.uint8)
    labelled = np.zeros(len(targets), dtype=np.bool_)
    for column in columns:
        labelled |= column.present()
    problems = Problems()
    for at, column in enumerate(columns):
        with problems.collect():
            values = read_truth(column)
            if (gaps := np.isnan(values) & labelled).any():
                raise column.refuse(gaps, "is missing in a row that has other labels. Give 1 or 0.")
            targets[:, at] = values == 1
    problems.raise_if_any()
    return targets, labelled


def _lists(column: Column, separator: str) -> tuple[list[list[str] | None], NDArray[np.int32]]:
    """The classes in each distinct cell, None being no label; and which of these each row has."""
    distinct, indices = column.distinct()
    texts = distinct.to_pylist()
    # An empty cell is the empty list, unless the column has `[]` for that.
    bracketed = any(text.startswith("[") for text in texts)
    unlabelled = set(MISSING) - (set() if bracketed else {""})
    return [None if text in unlabelled else _items(text, separator) for text in texts], indices


def _items(text: str, separator: str) -> list[str]:
    items = text.split(separator)
    if re.fullmatch(_LIST, text):
        items = ["".join(groups) for groups in _ITEM.findall(text[1:-1])]  # as Python prints one
        with suppress(ValueError, RecursionError):
            items = [str(item) for item in json.loads(text) if item is not None]
    return [item.strip() for item in items if item.strip()]
