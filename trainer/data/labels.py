"""The label column: which task it implies, and its targets."""

import re
from collections import Counter
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from trainer.data.drift import Profile
from trainer.data.outliers import fit_codes_below, without_codes, without_outliers
from trainer.data.saved import Saved
from trainer.data.table.categories import (
    ABSENT,
    UNKNOWN,
    common_missing_words,
    count_values,
    declaring,
    look_up,
    merge_spellings,
)
from trainer.data.table.cells import Column, Floats, Indices
from trainer.data.table.codes import PADDED, are_codes
from trainer.data.table.durations import Duration
from trainer.data.table.numbers import NumberReader
from trainer.data.table.units import Notation, fit_notation, read_numbers
from trainer.errors import InputError, refuse
from trainer.schema.data.table import ColumnKind
from trainer.wording import counted, listing, printable, quoted

MAX_CLASSES = 1_000
_FEW_VALUES = 20
_WILD_SPANS = 100
_CODE_SPANS = 10
_CLASS_NAME = re.compile(r"(?i)(.*[ _-])?(label|class|category)([ _-]?id)?")


class ClassLabel(Saved):
    type: Literal["classification"] = "classification"
    column: str
    classes: list[str] = Field(min_length=2)
    """As the training file spells them."""
    values: list[float] | None = None
    """Ascending, if the classes are numbers; then `3` and `3.0` are one class."""
    codes_below: float | None = None
    """Below this, a number of nines such as -9999 stands for a missing label."""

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
            values = without_codes(numbers.read(column), self.codes_below)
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
    notation: Notation | None = None
    codes_below: float | None = None
    """Below this, a number of nines such as -9999 stands for a missing label."""
    profile: Profile | None = None

    def read(self, column: Column, numbers: NumberReader) -> Floats:
        return without_codes(read_numbers(column, numbers, self.notation), self.codes_below)

    def mismatch(self, column: Column, numbers: NumberReader, series: bool) -> str | None:
        """How a later file's labels are unlike the training labels, if they are."""
        return self.profile.mismatch(self.read(column, numbers), series) if self.profile else None

    def describe(self) -> str:
        unit = f", in {printable(self.notation.symbol)}" if self.notation else ""
        return f"{printable(self.column)} (mean {self.mean:.6g}, deviation {self.scale:.6g}{unit})"

    def scaled_to(self, labels: Floats) -> Self:
        scale = float(labels.std()) if np.ptp(labels) else 0.0
        mean, profile = float(labels.mean()), Profile.fit(labels)
        return self.model_copy(update={"mean": mean, "scale": scale or 1.0, "profile": profile})

    def targets(self, labels: Floats) -> NDArray[np.float32]:
        return ((labels - self.mean) / self.scale).astype(np.float32)


Label = Annotated[ClassLabel | NumberLabel, Field(discriminator="type")]


def infer_label(
    column: Column,
    numbers: NumberReader,
    task_type: str,
    kind: ColumnKind | None,
    notices: list[str],
    of_table: bool = False,
) -> tuple[Label, str]:
    """The label, not yet scaled, and the reason for its task. `kind` is from `data.columns`.

    `of_table` says that the config has that key, and `data.missing`.
    """
    name = quoted(column.name)
    if task_type not in ("auto", "classification", "regression"):
        raise refuse("task.type", f"{task_type} does not suit this data and its label, {name}.")
    if kind not in (None, "number", "duration", "category"):
        reason = "A label is a number, a duration or a category."
        raise refuse(f"data.columns.{column.name}", reason)
    if kind == "category" and task_type == "regression":
        raise refuse("task.type", f"regression needs numbers, and {name} is declared a category.")
    asked = "set by task.type" if task_type != "auto" else kind and "set by data.columns"
    if task_type == "auto" and kind:
        task_type = "classification" if kind == "category" else "regression"

    notation = Duration.fit(column) if kind == "duration" else fit_notation(column, numbers)
    values = None if kind == "category" else _as_numbers(column, numbers, notation, task_type)
    if values is None:
        settled = task_type != "auto" and not of_table
        words = Counter[str]() if kind else _classes_like_missing(column, settled, of_table)
        text_label = _text_classes(column, kind == "category", words, notices)
        count = len(text_label.classes)
        return text_label, asked or f"{name} holds text, with {count:,} different values"

    below = None if kind else fit_codes_below(values)
    values = without_codes(values, below)
    known = values[~np.isnan(values)]
    distinct = np.unique(known)
    are_classes, reason = _look_like_classes(column, distinct, len(known))
    if notation:
        are_classes, reason = False, f"{name} holds amounts in {printable(notation.symbol)}"
    # A constant label takes the way of classes, which refuses it.
    if len(distinct) < 2 or (task_type == "classification" if asked else are_classes):
        return _number_classes(column, values, below, notices), asked or reason
    _check_far_labels(column, values, bool(asked), of_table, notices)
    return NumberLabel(column=column.name, notation=notation, codes_below=below), asked or reason


def _as_numbers(
    column: Column, numbers: NumberReader, notation: Notation | None, task_type: str
) -> Floats | None:
    """None if the label is text."""
    numeric = numbers.is_numeric(column)
    if task_type == "regression" and not (notation or numeric):
        reason = f"regression needs numbers, and column {quoted(column.name)} holds text."
        raise refuse("task.type", f"{reason} Use task=classification.")
    if task_type != "regression":
        amounts = not are_codes(column) if numeric else isinstance(notation, Duration)
        levels = len(column.distinct()[0]) <= min(_FEW_VALUES, len(column.lines) / 2)
        if not amounts or (notation and (levels or task_type == "classification")):
            return None
    try:
        return read_numbers(column, numbers, notation, ", or set task=classification")
    except InputError:
        if task_type == "classification":
            return None
        raise


def _check_far_labels(
    column: Column, values: Floats, asked: bool, of_table: bool, notices: list[str]
) -> None:
    """One far value, such as 9999 or 1e9, would be all that the model learns."""
    known = np.sort(values[~np.isnan(values)])
    distinct, counts = np.unique(known, return_counts=True)
    for end, rest in ((0, distinct[1:]), (-1, distinct[:-1])):
        # Many a label is 0 in some rows, and large in the others.
        if asked or len(rest) < _FEW_VALUES / 4 or not distinct[end]:
            continue
        spans = _CODE_SPANS if counts[end] > 2 else _WILD_SPANS
        if abs(distinct[end] - rest[end]) > spans * np.ptp(rest):
            raise column.refuse(
                values == distinct[end],
                "is far from all other labels, and would dominate the loss. If it stands for a "
                f"missing label, {'list it in data.missing' if of_table else 'leave it out'}; "
                "if it is real, set task=regression.",
            )
    usual = without_outliers(known)
    if np.ptp(known) > _WILD_SPANS * np.ptp(usual):
        row = int(np.nanargmax(np.abs(values - usual.mean())))
        notices.append(
            f"{column.place(row)}: the label {quoted(column.text(row))} is far from the others, "
            "and will dominate the loss."
        )


def _classes_like_missing(column: Column, settled: bool, of_table: bool) -> Counter[str]:
    """Words such as `null` that are as common as a class. Unless `settled`, they are refused."""
    rows = np.arange(len(column.lines))
    words = common_missing_words(column, rows, count_values(column, rows))
    if settled or not words:
        return words
    ((word, count),) = words.most_common(1)
    keep = declaring(column, "category") if of_table else "set task=classification"
    skip = f"""set "data.missing=['{word}']\"""" if of_table else "leave them empty"
    raise refuse(
        "data.label",
        f"{quoted(word)} is in {count:,} rows of column {quoted(column.name)}, and may be a class "
        f"or a missing label. If it is a class, {keep}. To skip these rows, {skip}.",
    )


def _text_classes(
    column: Column, verbatim: bool, more: Counter[str], notices: list[str]
) -> ClassLabel:
    counts = count_values(column, np.arange(len(column.lines)), verbatim) + more
    if not verbatim:
        counts = merge_spellings(column, counts, notices)
    _check_classes(column, counts, notices)
    return ClassLabel(column=column.name, classes=sorted(counts))


def _number_classes(
    column: Column, values: Floats, codes_below: float | None, notices: list[str]
) -> ClassLabel:
    if (np.abs(values) >= 2**53).any():  # long codes, which floats cannot tell apart
        return _text_classes(column, False, Counter(), notices)
    rows = np.flatnonzero(~np.isnan(values))
    distinct, first, sizes = np.unique(values[rows], return_index=True, return_counts=True)
    classes = [column.text(row) for row in rows[first].tolist()]
    _check_classes(column, Counter(dict(zip(classes, sizes.tolist(), strict=True))), notices)
    if others := sorted(count_values(column, rows).keys() - set(classes)):
        notices.append(
            f"Column {quoted(column.name)}: {listing(others)} joined the class of equal value. "
            f"To keep spellings apart, {declaring(column, 'category')}."
        )
    return ClassLabel(
        column=column.name, classes=classes, values=distinct.tolist(), codes_below=codes_below
    )


def _look_like_classes(column: Column, distinct: Floats, rows: int) -> tuple[bool, str]:
    name, count = column.name, len(distinct)
    if (distinct != distinct.round()).any():
        return False, f"{quoted(name)} holds numbers with fractions"
    holds = f"{quoted(name)} holds {count:,} different whole numbers"
    if count > 2 and 2 * count > rows:
        return False, f"{holds} in {rows:,} rows"
    if count <= _FEW_VALUES:
        return True, f"{quoted(name)} holds only {count} different whole numbers"
    if count <= MAX_CLASSES and (column.matches(PADDED) & column.matches(r"\d{3,}")).any():
        return True, f"{holds}, padded with zeros as codes are"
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
