"""Writes a task's answers as a table."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trainer.data.preprocessing import Preprocessing
from trainer.wording import quoted

_CELLS_AT_ONCE = 2**16
_DIGITS = 7  # what float32 holds
_FORMULA_STARTS = ("=", "+", "-", "@")
# A sign followed by no operator, name or bracket computes nothing.
_HARMLESS = re.compile(r"[-+][\d., ]*(?:[eE][-+]?\d+|%)?|[-+=@]+")

Column = NDArray[Any] | list[Any]


def format_predictions(
    answers: Mapping[str, Any],
    carried: Mapping[str, list[str]],
    separator: str = ",",
    show: Callable[[str], str] = str,
    header: bool = True,
) -> Iterator[bytes]:
    """Blocks of UTF-8: the carried columns, and then the columns of a task's answers.

    `show` is applied to all text from the user's files.
    """

    def cell(text: str) -> str:
        return not_a_formula(show(text))

    own = answer_columns(answers)
    if header:
        names = [*_apart_from(list(own), list(carried)), *own]
        yield _format_rows([list(map(cell, names))], separator)
    step = max(1, _CELLS_AT_ONCE // (len(carried) + len(own)))
    for start in range(0, len(next(iter(own.values()))), step):
        rows = slice(start, start + step)
        columns = [_cells(column[rows], cell) for column in (*carried.values(), *own.values())]
        yield _format_rows([list(row) for row in zip(*columns, strict=True)], separator)


def answer_columns(answers: Mapping[str, Any]) -> dict[str, Column]:
    """An answer of several numbers for each example becomes `NAME_0`, `NAME_1` and so on."""
    columns: dict[str, Column] = {}
    for name, values in answers.items():
        values = values.numpy(force=True) if isinstance(values, Tensor) else values
        if isinstance(values, np.ndarray) and values.shape[1:] not in ((), (1,)):
            flat = values.reshape(len(values), math.prod(values.shape[1:]))
            columns |= {f"{name}_{at}": column for at, column in enumerate(flat.T)}
        else:
            columns[name] = values.ravel() if isinstance(values, np.ndarray) else list(values)
    return columns


def first_not_finite(answers: Mapping[str, Any]) -> int | None:
    """The first example whose answer holds a NaN or an infinity."""
    rows = []
    for values in answers.values():
        if isinstance(values, Tensor):
            rows += (~values.isfinite()).nonzero()[:1, 0].tolist()
        else:
            rows += [
                at for at, v in enumerate(values) if isinstance(v, float) and not math.isfinite(v)
            ]
    return min(rows, default=None)


def formula_notices(carried: Mapping[str, list[str]], fitted: Preprocessing) -> list[str]:
    """What `format_predictions` will not write as it was, which matters to a join."""
    places = {"The header": list(carried), "The prediction column": fitted.classes or []}
    places |= {f"Column {quoted(name)}": texts for name, texts in carried.items()}
    return [
        f"{place}: text such as {quoted(changed)} is written with an apostrophe before it, so "
        "that no spreadsheet runs it as a formula. Remove that before joining on it."
        for place, texts in places.items()
        if (changed := next((text for text in texts if not_a_formula(text) != text), None))
    ]


def _cells(column: Column, cell: Callable[[str], str]) -> list[str]:
    if isinstance(column, np.ndarray):
        if column.dtype.kind == "f":
            return [f"{value:.{_DIGITS}g}" for value in column.tolist()]
        column = column.tolist()
    return [cell(value) if isinstance(value, str) else _written(value, cell) for value in column]


def _written(value: Any, cell: Callable[[str], str]) -> str:
    return repr(value) if type(value) in (int, float) else cell(str(value))


def _apart_from(own: list[str], names: list[str]) -> list[str]:
    """`names`, with a prefix on those that one of our `own` columns has too."""
    reserved = {name.casefold() for name in own}
    taken = reserved | {name.casefold() for name in names}
    renamed = []
    for name in names:
        if name.casefold() in reserved:
            while name.casefold() in taken:
                name = f"input_{name}"
            taken.add(name.casefold())
        renamed.append(name)
    return renamed


def not_a_formula(text: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe leads it."""
    if text.startswith(_FORMULA_STARTS) and not _HARMLESS.fullmatch(text):
        return f"'{text}"
    return text


def _format_rows(rows: list[list[str]], separator: str) -> bytes:
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
