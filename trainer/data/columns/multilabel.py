"""A label of any number of classes: columns of yes and no, or one column of lists."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.cells import MISSING, Column, Mask, evenly
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.labels import ClassLabel, class_names
from trainer.data.examples import MAX_CLASSES, LabelCells
from trainer.data.parsing.categories import codes_like_missing, commonest_first
from trainer.data.parsing.truth import read_truth
from trainer.data.sources import Source
from trainer.data.spelling import value_key
from trainer.errors import Problems, refuse
from trainer.signature import TARGET, Inputs, Target
from trainer.wording import listing, printable, quoted

MAX_TARGETS = 2**30

_FEW_VALUES = 20
_FEWEST_SEQUENCES = 3
_ROWS_INSPECTED = 200
_SEPARATORS = ";|,"
_LIST = r"(?s)\[.*\]"
_INTERVAL = r"\[[-+\d.e]+, ?[-+\d.e]+\]"
_FRACTION = re.compile(r"-?\d*\.\d+(?:[eE][-+]?\d+)?")
_ITEM = re.compile(r"'([^']*)'|\"([^\"]*)\"|([^,\s][^,]*)")


class MultiLabel(LabelEncoder):
    """Any number of classes. The target has a 0 or 1 for each."""

    type: Literal["multilabel"] = "multilabel"
    columns: list[str] = Field(min_length=1)
    """One for each class, or one that lists an example's classes."""
    classes: list[str] = Field(min_length=2)
    separator: str = ";"
    """Between the classes of a list that has no brackets. A space stands for any run of spaces."""
    reads_na: bool = False
    """`NA` alone in a cell is a class, and no missing label."""

    @property
    def column(self) -> str:
        return self.columns[0]

    def describe(self) -> str:
        source = printable(self.column) if len(self.columns) == 1 else "a column for each class"
        return f"{source} (any of {len(self.classes):,} classes: {listing(self.classes)})"

    @property
    def column_names(self) -> list[str]:
        return self.columns

    def count(self, train: Source) -> list[int]:
        return list(map(int, train.arrays[TARGET].sum(axis=0)))

    def target(self, inputs: Inputs) -> Target:
        return Target(self.type, shape=(len(self.classes),), classes=self.classes)

    def show(self, target: NDArray[Any]) -> str:
        return ", ".join(self.classes[at] for at in np.flatnonzero(target))

    def output_names(self) -> list[Hashable]:
        return class_names(self.type, self.classes)

    def read(self, cells: LabelCells) -> tuple[NDArray[Any], Mask]:
        columns, flags = cells.columns, cells.flags
        if flags is not None and flags.shape[1] == len(self.classes):
            return flags, np.ones(len(flags), np.bool_)
        if cells.array is not None or len(columns) != len(self.columns):
            reason = f"Each label must be a row of {len(self.classes)} 0s and 1s."
            raise refuse(str(cells.column.path), reason)
        rows = len(columns[0].lines)
        if rows * len(self.classes) > MAX_TARGETS:
            raise refuse(
                "data.label",
                f"{rows:,} rows of {len(self.classes):,} classes are more than the limit of "
                f"{MAX_TARGETS:,} targets. Use fewer rows or classes.",
            )
        return self._read_lists(columns[0]) if len(columns) == 1 else _read_flags(columns)

    def _read_lists(self, column: Column) -> tuple[NDArray[np.uint8], Mask]:
        lists, indices = _lists(column, self.separator, self.reads_na)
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
    """Suggest multilabel if `a;b` or `a b` is a class beside `a`."""
    classes = set(label.classes)
    combined = len({word for name in classes for word in name.split()}) < len(classes)
    for name in label.classes:
        pieces = {piece.strip() for piece in re.split(f"[{_SEPARATORS}]", name)}
        words = set(name.split())
        if (len(pieces) > 1 and pieces & classes) or (
            len(words) > 1 and (words <= classes or combined)
        ):
            return [f"{quoted(name)} is read as one class. If it is several, set task=multilabel."]
    return []


def refuse_tags(label: Column, inputs: Sequence[Column]) -> None:
    """Refuses a label that has as many items in each row as an input has tokens."""
    rows = evenly(np.flatnonzero(label.present()), _ROWS_INSPECTED)

    def lengths(column: Column) -> NDArray[np.int64]:
        texts = column.cells.take(rows).to_pylist()
        return np.array([len(_items(text, "," if text[:1] == "[" else " ")) for text in texts])

    tags = lengths(label)
    few_classes = len(label.take(rows).distinct()[0]) <= _FEW_VALUES
    if few_classes or len(set(tags.tolist())) < _FEWEST_SEQUENCES:
        return
    for column in inputs:
        if (lengths(column) == tags)[tags > 1].mean() >= 0.95:
            raise refuse(
                "data.label",
                f"Column {quoted(label.name)} has a tag for each token of {quoted(column.name)}. "
                "To train a tagger, set data=tagged and name that column in data.tokens. If each "
                "cell is a class or lists classes, set task=classification or task=multilabel.",
            )


def fit_multilabel(columns: Sequence[Column], notices: list[str]) -> MultiLabel:
    """Find the classes of several yes-or-no columns, or of one column of lists."""
    names = [column.name for column in columns]
    if len(columns) > 1:
        _check_count(names, "data.label names")
        return MultiLabel(columns=names, classes=names)
    (column,) = columns
    separator = next((mark for mark in _SEPARATORS if column.holds(mark)), None)
    separator = separator or (" " if _shares_words(column) else _SEPARATORS[0])
    lists, indices = _lists(column, separator, reads_na=False)
    _refuse_sequences(column, lists, indices)
    named = {name for found in lists for name in found or []}
    if reads_na := "NA" in named or bool(codes_like_missing({*named, "NA"})):
        lists, indices = _lists(column, separator, reads_na)
    counts: Counter[str] = Counter()
    for found, rows in zip(lists, np.bincount(indices).tolist(), strict=True):
        counts.update(dict.fromkeys(found or [], rows))
    usual = {value_key(name): name for name in reversed(commonest_first(counts))}
    classes = sorted(usual.values())
    _check_count(classes, f"Column {quoted(column.name)} of {column.path.name} holds")
    if max(len(found or []) for found in lists) < 2:
        notices.append(
            f"No row of column {quoted(column.name)} has more than one class. "
            "The classes of a row are separated by a semicolon, a bar, a comma or spaces."
        )
    return MultiLabel(columns=names, classes=classes, separator=separator, reads_na=reads_na)


def _shares_words(column: Column) -> bool:
    """Whether a word occurs in two different cells, as `dent` and `dent crack` show."""
    cells = (set(text.strip("[]").split()) for text in column.sample().cells.unique().to_pylist())
    return max(Counter(word for words in cells for word in words).values(), default=0) > 1


def _refuse_sequences(
    column: Column, lists: list[list[str] | None], indices: NDArray[np.int32]
) -> None:
    """Refuse lists that repeat an item or hold measurements, as no set of classes does."""
    several = np.array([len(found or []) > 1 for found in lists])[indices]
    repeating = np.array([len(set(found or [])) < len(found or []) for found in lists])
    repeats = repeating[indices]
    fractions = np.array([any(map(_FRACTION.fullmatch, found or [])) for found in lists])[indices]
    items = [item for found in lists for item in found or []]
    if repeating.sum() >= _FEWEST_SEQUENCES and 4 * repeats.sum() > several.sum():
        raise refuse(
            column.place(int(repeats.argmax())),
            f"{quoted(column.text(int(repeats.argmax())))} repeats its items, so it is a sequence "
            "and no set of classes. For a tag on each word, set data=tagged. For multilabel, "
            "list each of a row's classes once.",
        )
    if fractions.any() and 2 * len(set(items)) > len(items):
        raise refuse(
            "data.label",
            f"Column {quoted(column.name)} holds lists of measurements. To predict several "
            "numbers, give each a column, and list those: 'data.label=[a,b]'.",
        )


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


def _lists(
    column: Column, separator: str, reads_na: bool
) -> tuple[list[list[str] | None], NDArray[np.int32]]:
    """The classes in each distinct cell, None being no label; and which of these each row has."""
    distinct, indices = column.distinct()
    texts = distinct.to_pylist()
    # An empty cell is the empty list, unless the column has `[]` for that.
    bracketed = any(text.startswith("[") for text in texts)
    unlabelled = set(MISSING) - (set() if bracketed else {""}) - ({"NA"} if reads_na else set())
    return [None if text in unlabelled else _items(text, separator) for text in texts], indices


def _items(text: str, separator: str) -> list[str]:
    items = text.split(separator.strip() or None)
    if re.fullmatch(_LIST, text):
        items = ["".join(groups) for groups in _ITEM.findall(text[1:-1])]  # as Python prints one
        if separator == " " and not re.search("['\"]", text):  # as NumPy prints numbers
            items = text[1:-1].split()
        with suppress(ValueError, RecursionError):
            items = [str(item) for item in json.loads(text) if item is not None]
    return [item.strip() for item in items if item.strip()]
