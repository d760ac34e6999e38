"""The label column: which task it implies, and its targets."""

import re
from collections import Counter
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from trainer.data.outliers import without_outliers
from trainer.data.saved import Saved
from trainer.data.table.categories import (
    ABSENT,
    UNKNOWN,
    count_values,
    declaring,
    look_up,
    merge_spellings,
)
from trainer.data.table.cells import Column, Floats, Indices
from trainer.data.table.numbers import NumberReader
from trainer.errors import InputError, refuse
from trainer.spec.data.table import ColumnKind
from trainer.wording import counted, listing, printable, quoted

MAX_CLASSES = 1_000
_FEW_VALUES = 20
_WILD_SPANS = 100
_CLASS_NAME = re.compile(r"(?i)(.*[ _-])?(label|class|category)([ _-]?id)?")


class ClassLabel(Saved):
    type: Literal["classification"] = "classification"
    column: str
    classes: list[str] = Field(min_length=2)
    """As the training file spells them."""
    values: list[float] | None = None
    """Ascending, if the classes are numbers; then `3` and `3.0` are one class."""

    @model_validator(mode="after")
    def _one_value_each(self) -> Self:
        if self.values is not None and len(self.values) != len(self.classes):
            raise ValueError("there must be one value for each class")
        return self

    def read(self, column: Column, numbers: NumberReader) -> Floats:
        """Class numbers, with NaN for rows without a label."""
        if self.values is None:
            indices = look_up(column, self.classes)
        else:
            values = numbers.read(column)
            indices = np.where(np.isnan(values), ABSENT, UNKNOWN)
            known = np.isin(values, self.values)
            indices[known] = np.searchsorted(self.values, values[known])
        if (unknown := indices == UNKNOWN).any():
            raise column.refuse(
                unknown, f"is not a class of the training data: {listing(self.classes)}."
            )
        return np.where(indices == ABSENT, np.nan, indices)

    def describe(self) -> str:
        classes = f"{len(self.classes):,} classes: {listing(self.classes)}"
        return f"{printable(self.column)} ({classes})"

    def targets(self, labels: Floats) -> Indices:
        return labels.astype(np.int64)


class NumberLabel(Saved):
    type: Literal["regression"] = "regression"
    column: str
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)

    def read(self, column: Column, numbers: NumberReader) -> Floats:
        return numbers.read(column)

    def describe(self) -> str:
        return f"{printable(self.column)} (mean {self.mean:.6g}, deviation {self.scale:.6g})"

    def scaled_to(self, labels: Floats) -> Self:
        scale = float(labels.std()) if np.ptp(labels) else 0.0
        return self.model_copy(update={"mean": float(labels.mean()), "scale": scale or 1.0})

    def targets(self, labels: Floats) -> NDArray[np.float32]:
        return ((labels - self.mean) / self.scale).astype(np.float32)


Label = Annotated[ClassLabel | NumberLabel, Field(discriminator="type")]


def infer_label(
    column: Column,
    numbers: NumberReader,
    task_type: str,
    kind: ColumnKind | None,
    notices: list[str],
) -> tuple[Label, str]:
    """The label, not yet scaled, and the reason for its task. `kind` is from `data.columns`."""
    name = quoted(column.name)
    if task_type not in ("auto", "classification", "regression"):
        raise refuse("task.type", f"{task_type} does not suit this data and its label, {name}.")
    if kind not in (None, "number", "category"):
        raise refuse(f"data.columns.{column.name}", "A label is a number or a category.")
    if kind == "category" and task_type == "regression":
        raise refuse("task.type", f"regression needs numbers, and {name} is declared a category.")
    asked = "set by task.type" if task_type != "auto" else kind and "set by data.columns"
    if task_type == "auto" and kind:
        task_type = "regression" if kind == "number" else "classification"

    values = None if kind == "category" else _as_numbers(column, numbers, task_type)
    if values is None:
        text_label = _text_classes(column, kind == "category", notices)
        count = len(text_label.classes)
        return text_label, asked or f"{name} holds text, with {count:,} different values"

    known = np.sort(values[~np.isnan(values)])
    distinct = np.unique(known)
    are_classes, reason = _look_like_classes(column.name, distinct, len(known))
    # A constant label takes the way of classes, which refuses it.
    if len(distinct) < 2 or (task_type == "classification" if asked else are_classes):
        return _number_classes(column, values, notices), asked or reason
    usual = without_outliers(known)
    if np.ptp(known) > _WILD_SPANS * np.ptp(usual):
        row = int(np.nanargmax(np.abs(values - usual.mean())))
        notices.append(
            f"{column.place(row)}: the label {quoted(column.text(row))} is far from the others, "
            "and will dominate the loss."
        )
    return NumberLabel(column=column.name), asked or reason


def _as_numbers(column: Column, numbers: NumberReader, task_type: str) -> Floats | None:
    """None if the label is text."""
    if not numbers.is_numeric(column):
        if task_type == "regression":
            reason = f"regression needs numbers, and column {quoted(column.name)} holds text."
            raise refuse("task.type", f"{reason} Use task=classification.")
        return None
    try:
        return numbers.read(column, ", or set task=classification")
    except InputError:
        if task_type == "classification":
            return None
        raise


def _text_classes(column: Column, verbatim: bool, notices: list[str]) -> ClassLabel:
    counts = count_values(column, np.arange(len(column.lines)), verbatim)
    if not verbatim:
        counts = merge_spellings(column, counts, notices)
    _check_classes(column, counts, notices)
    return ClassLabel(column=column.name, classes=sorted(counts))


def _number_classes(column: Column, values: Floats, notices: list[str]) -> ClassLabel:
    if (np.abs(values) >= 2**53).any():  # long codes, which floats cannot tell apart
        return _text_classes(column, False, notices)
    rows = np.flatnonzero(~np.isnan(values))
    distinct, first, sizes = np.unique(values[rows], return_index=True, return_counts=True)
    classes = [column.text(row) for row in rows[first].tolist()]
    _check_classes(column, Counter(dict(zip(classes, sizes.tolist(), strict=True))), notices)
    if others := sorted(count_values(column, rows).keys() - set(classes)):
        notices.append(
            f"Column {quoted(column.name)}: {listing(others)} joined the class of equal value. "
            f"To keep spellings apart, {declaring(column, 'category')}."
        )
    return ClassLabel(column=column.name, classes=classes, values=distinct.tolist())


def _look_like_classes(name: str, distinct: Floats, rows: int) -> tuple[bool, str]:
    count = len(distinct)
    if (distinct != distinct.round()).any():
        return False, f"{quoted(name)} holds numbers with fractions"
    holds = f"{quoted(name)} holds {count:,} different whole numbers"
    if count > 2 and 2 * count > rows:
        return False, f"{holds} in {rows:,} rows"
    if count <= _FEW_VALUES:
        return True, f"{quoted(name)} holds only {count} different whole numbers"
    if count <= MAX_CLASSES and np.ptp(distinct) == count - 1 and _CLASS_NAME.fullmatch(name):
        return True, f"{holds} with no gap, and is named like a class"
    return False, holds


def _check_classes(column: Column, counts: Counter[str], notices: list[str]) -> None:
    subject = f"Column {quoted(column.name)} of {column.path.name}"
    if not counts:
        raise refuse("data.label", f"{subject} is empty.")
    if len(counts) == 1:
        raise refuse(
            "data.label",
            f"{subject} has a single class or value, {quoted(next(iter(counts)))}. "
            "There is nothing to learn without at least two.",
        )
    if len(counts) > MAX_CLASSES:
        raise refuse(
            "data.label",
            f"{subject} has {len(counts):,} different values; the limit is {MAX_CLASSES:,} "
            "classes. Choose another column or, for numbers, set task=regression.",
        )
    if len(counts) == counts.total() > _FEW_VALUES:
        raise refuse(
            "data.label",
            f"{subject} has another value in every row, so these are no classes. "
            "Choose another column or, for numbers, set task=regression.",
        )
    if lone := [text for text, count in counts.items() if count == 1]:
        notices.append(
            f"{subject} has {counted(len(lone), 'label')} with only one row: {listing(lone)}."
        )
