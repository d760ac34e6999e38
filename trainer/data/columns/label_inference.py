"""Tells from its cells what kind of label a column or an array is."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Column, Floats
from trainer.data.columns.base import LabelEncoder
from trainer.data.columns.labels import ClassLabel, NumberLabel
from trainer.data.columns.multilabel import (
    MultiLabel,
    fit_multilabel,
    holds_lists,
    refuse_tags,
    remark_on_joined_classes,
)
from trainer.data.columns.several_labels import SeveralLabels
from trainer.data.examples import MAX_CLASSES, LabelCells
from trainer.data.parsing.categories import (
    common_missing_words,
    count_values,
    declaring,
    merge_spellings,
)
from trainer.data.parsing.codes import PADDED, are_codes
from trainer.data.parsing.durations import Duration
from trainer.data.parsing.numbers import NumberReader
from trainer.data.parsing.truth import share_of_truths
from trainer.data.parsing.units import Notation, fit_notation, read_numbers
from trainer.data.statistics.outliers import fit_codes_below, without_codes, without_outliers
from trainer.errors import InputError, Problems, did_you_mean, refuse
from trainer.schema.data.table import ColumnKind
from trainer.schema.task.base import LabelRequest
from trainer.wording import counted, listing, printable, quoted

_FEW_VALUES = 20
_WILD_SPANS = 100
_CODE_SPANS = 10
_LEAST_SHARE_OF_FLAGS = 0.98
_CLASS_NAME = re.compile(r"(?i)(.*[ _-])?(label|class|category)([ _-]?id)?")


def infer_label(cells: LabelCells, wanted: str, notices: list[str]) -> tuple[LabelEncoder, str]:
    """Infer the label of texts, pictures or arrays, not yet scaled, and the reason for its kind.

    `wanted` is the task's `LabelRequest.kind`.
    """
    column, because = cells.column, cells.classes_because
    several = len(cells.not_one_hot()) > 0 if because else holds_lists(column)
    if cells.array is not None and (cells.flags is None or (several and wanted == "regression")):
        return _infer_array_label(cells.array, column.path, wanted)
    if wanted == "multilabel" or (wanted == "auto" and several):
        reason = "an example may have several classes" if several else "set by task.type"
        if cells.flags is None:
            return fit_multilabel([column], notices), reason
        names = [str(at) for at in range(cells.flags.shape[1])]
        return MultiLabel(columns=names, classes=names), reason
    if because and wanted in ("auto", "classification"):
        kind: ColumnKind | None = "category" if cells.verbatim else None
        return _infer_column(column, cells.numbers, "classification", kind, notices)[0], because
    return _infer_column(column, cells.numbers, wanted, None, notices)


def infer_table_label(
    cells: LabelCells,
    request: LabelRequest,
    declared: Mapping[str, ColumnKind],
    inputs: Sequence[Column],
    notices: list[str],
) -> tuple[LabelEncoder, str]:
    """As `infer_label`, for a table, which has `data.columns` and may have several labels."""
    (column, *more), wanted = cells.columns, request.kind
    kind = declared.get(column.name)
    if wanted == "multi" or (wanted == "auto" and more and not _are_flags(cells.columns)):
        return _infer_several(cells, request, declared, inputs, notices)
    if wanted == "auto" and not (kind or more):
        refuse_tags(column, inputs)
    if wanted == "multilabel":
        reason = "set by task.type"
    elif more and wanted != "auto":
        raise refuse("data.label", f"{wanted} has one label. For several, set task=multi.")
    elif more:
        reason = "data.label names several columns"
    elif wanted == "auto" and kind is None and holds_lists(column):
        reason = f"{quoted(column.name)} holds lists"
    else:
        label, reason = _infer_column(column, cells.numbers, wanted, kind, notices, of_table=True)
        if wanted == "auto" and isinstance(label, ClassLabel):
            notices += remark_on_joined_classes(label)
        return label, reason
    for column in cells.columns:
        if column.name in declared:
            raise refuse(f"data.columns.{column.name}", "A multilabel column takes no kind.")
    return fit_multilabel(cells.columns, notices), reason


def _are_flags(columns: Sequence[Column]) -> bool:
    """Whether all columns hold yes and no, but perhaps for a stray cell, which is then refused."""
    return all(share_of_truths(column) >= _LEAST_SHARE_OF_FLAGS for column in columns)


def _infer_several(
    cells: LabelCells,
    request: LabelRequest,
    declared: Mapping[str, ColumnKind],
    inputs: Sequence[Column],
    notices: list[str],
) -> tuple[LabelEncoder, str]:
    names, problems, labels = [column.name for column in cells.columns], Problems(), []
    if len(names) < 2:
        raise refuse("data.label", "task=multi needs two or more columns: 'data.label=[a,b]'.")
    for name in (name for name, _ in request.heads if name not in names):
        hint = f"{did_you_mean(name, names)}\nThe labels: {listing(names)}"
        problems.add(f"task.labels.{name}", f"There is no such label.{hint}")
    for column in cells.columns:
        with problems.collect():
            own = dict(request.heads).get(column.name, LabelRequest())
            alone = LabelCells([column], cells.numbers)
            labels.append(infer_table_label(alone, own, declared, inputs, notices)[0])
    problems.raise_if_any()
    reason = "data.label names several columns, and not all hold yes and no"
    label = SeveralLabels.model_validate({"labels": labels})
    return label, reason if request.kind == "auto" else "set by task.type"


def _infer_array_label(array: NDArray[Any], path: Path, wanted: str) -> tuple[LabelEncoder, str]:
    shape = list(array.shape[1:])
    if wanted not in ("auto", "classification", "regression"):
        reason = f"{wanted} does not suit the labels of {path}, which are numbers of shape {shape}."
        raise refuse("task.type", reason)
    distinct = np.unique(array[array >= 0]).astype(np.float64)
    whole = array.dtype.kind != "f" or np.isin(distinct, (0, 1)).all()
    few = whole and 0 < len(distinct) <= _FEW_VALUES and distinct[-1] < MAX_CLASSES
    # -1 and -100 mark places to leave out. More negative numbers than one are amounts.
    few = few and len(np.unique(array[array < 0])) <= 1
    asked = "set by task.type" if wanted != "auto" else ""
    if wanted == "regression" or not (asked or few):
        return NumberLabel(
            column="target", shape=shape
        ), asked or "each label is an array of numbers"
    if len(distinct) < 2 or distinct[-1] >= MAX_CLASSES:
        reason = f"The labels of {path} need two or more class numbers, all below {MAX_CLASSES:,}."
        raise refuse("data.label", f"{reason} For amounts, set task=regression.")
    classes = [str(number) for number in range(int(distinct[-1]) + 1)]
    reason = asked or f"each label is an array of only {len(distinct)} different whole numbers"
    return ClassLabel(column="label", shape=shape, classes=classes), reason


def _infer_column(
    column: Column,
    numbers: NumberReader,
    wanted: str,
    kind: ColumnKind | None,
    notices: list[str],
    of_table: bool = False,
) -> tuple[LabelEncoder, str]:
    """Tell classes from amounts. `kind` is from `data.columns`.

    `of_table` says that the config has that key, and `data.missing`.
    """
    name = quoted(column.name)
    if wanted not in ("auto", "classification", "regression"):
        raise refuse("task.type", f"{wanted} does not suit this data and its label, {name}.")
    if kind not in (None, "number", "duration", "category"):
        reason = "A label is a number, a duration or a category."
        raise refuse(f"data.columns.{column.name}", reason)
    if kind == "category" and wanted == "regression":
        raise refuse("task.type", f"regression needs numbers, and {name} is declared a category.")
    asked = "set by task.type" if wanted != "auto" else kind and "set by data.columns"
    if wanted == "auto" and kind:
        wanted = "classification" if kind == "category" else "regression"

    notation = Duration.fit(column) if kind == "duration" else fit_notation(column, numbers)
    values = None if kind == "category" else _as_numbers(column, numbers, notation, wanted)
    if values is None:
        settled = wanted != "auto" and not of_table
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
    if len(distinct) < 2 or (wanted == "classification" if asked else are_classes):
        return _number_classes(column, values, below, notices), asked or reason
    _check_far_labels(column, values, bool(asked), of_table, notices)
    return NumberLabel(column=column.name, notation=notation, codes_below=below), asked or reason


def _as_numbers(
    column: Column, numbers: NumberReader, notation: Notation | None, wanted: str
) -> Floats | None:
    """Parse the labels as numbers. None if they are text."""
    numeric = numbers.is_numeric(column)
    if wanted == "regression" and not (notation or numeric):
        reason = f"regression needs numbers, and column {quoted(column.name)} holds text."
        raise refuse("task.type", f"{reason} Use task=classification.")
    if wanted != "regression":
        amounts = not are_codes(column) if numeric else isinstance(notation, Duration)
        levels = len(column.distinct()[0]) <= min(_FEW_VALUES, len(column.lines) / 2)
        if not amounts or (notation and (levels or wanted == "classification")):
            return None
    try:
        return read_numbers(column, numbers, notation, ", or set task=classification")
    except InputError:
        if wanted == "classification":
            return None
        raise


def _check_far_labels(
    column: Column, values: Floats, asked: bool, of_table: bool, notices: list[str]
) -> None:
    """Refuse or report a far label, such as 9999 or 1e9: it would be all that the model learns."""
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
