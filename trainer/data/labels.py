"""The label column: which task it implies, and its targets."""

import re
from collections import Counter
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from trainer.data.categories import ABSENT, UNKNOWN, count_values, look_up, merge_spellings
from trainer.data.cells import Column, Floats, Indices
from trainer.data.numbers import NumberReader
from trainer.data.saved import Saved
from trainer.data.spelling import counted, listing, quoted
from trainer.errors import InputError, refuse
from trainer.spec.data import ColumnKind

MAX_CLASSES = 1_000
_FEW_VALUES = 20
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

    def targets(self, labels: Floats) -> Indices:
        return labels.astype(np.int64)


class NumberLabel(Saved):
    type: Literal["regression"] = "regression"
    column: str
    mean: float = 0.0
    scale: float = Field(default=1.0, gt=0)

    def read(self, column: Column, numbers: NumberReader) -> Floats:
        return numbers.read(column)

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
    if kind == "category" and task_type == "regression":
        raise refuse("task.type", f"regression needs numbers, and {name} is declared a category.")
    asked = "set by task.type" if task_type != "auto" else kind and "set by data.columns"
    if task_type == "auto" and kind:
        task_type = "regression" if kind == "number" else "classification"

    numeric = kind != "category" and numbers.is_numeric(column)
    if task_type == "regression" and not numeric:
        raise refuse(
            "task.type",
            f"regression needs numbers, and column {name} holds text. Use task=classification.",
        )
    try:
        values = numbers.read(column, ", or set task=classification") if numeric else None
    except InputError:
        if task_type != "classification":
            raise
        values = None
    if values is None:
        counts = count_values(column, np.arange(len(column.lines)))
        if kind != "category":
            counts = merge_spellings(column, counts, notices)
        _check_classes(column, counts, notices)
        label = ClassLabel(column=column.name, classes=sorted(counts))
        return label, asked or f"{name} holds text, with {len(counts):,} different values"

    rows = np.flatnonzero(~np.isnan(values))
    distinct, first, sizes = np.unique(values[rows], return_index=True, return_counts=True)
    are_classes, reason = _look_like_classes(column.name, distinct, len(rows))
    if len(distinct) > 1 and (task_type == "regression" or not (asked or are_classes)):
        return NumberLabel(column=column.name), asked or reason
    classes = [column.text(row) for row in rows[first].tolist()]
    _check_classes(column, Counter(dict(zip(classes, sizes.tolist(), strict=True))), notices)
    label = ClassLabel(column=column.name, classes=classes, values=distinct.tolist())
    return label, asked or reason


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
