"""Writes a task's answers as a table of text."""

import csv
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainer.data import Preprocessing
from trainer.errors import refuse
from trainer.wording import quoted

_CELLS_AT_ONCE = 2**16
_MOST_COLUMNS = 2**14  # as many as a spreadsheet has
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
    """Yield blocks of UTF-8: the carried columns, and then the columns of a task's answers.

    `show` is applied to all text from the user's files.
    """

    def cell(text: str) -> str:
        return not_a_formula(show(text))

    own = flat_columns(answers)
    if header:
        names = [*apart_from(list(own), list(carried)), *own]
        yield _format_rows([list(map(cell, names))], separator)
    step = max(1, _CELLS_AT_ONCE // (len(carried) + len(own)))
    for start in range(0, len(next(iter(own.values()))), step):
        rows = slice(start, start + step)
        columns = [_cells(column[rows], cell) for column in (*carried.values(), *own.values())]
        yield _format_rows([list(row) for row in zip(*columns, strict=True)], separator)


def as_column(values: Any) -> Column:
    """Convert an answer to an array of numbers, or else to a list."""
    if isinstance(values, Tensor):
        return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    if isinstance(values, np.ndarray):
        return values if values.dtype.kind in "biuf" else values.tolist()
    return list(values)


def flat_columns(answers: Mapping[str, Any]) -> dict[str, Column]:
    """An answer of several numbers for each example becomes `NAME_0`, `NAME_1` and so on."""
    columns: dict[str, Column] = {}
    for name, values in answers.items():
        if isinstance(column := as_column(values), list):
            columns[name] = column
        elif (width := math.prod(column.shape[1:])) == 1:
            columns[name] = column.ravel()
        elif width <= _MOST_COLUMNS:
            flat = column.reshape(len(column), width)
            columns |= {f"{name}_{at}": numbers for at, numbers in enumerate(flat.T)}
        else:
            reason = (
                f"The answer {name} has {width:,} numbers for each example, too many for a table."
            )
            raise refuse("output", f"{reason} Write arrays: output=NAME.npz.")
    return columns


def formula_notices(carried: Mapping[str, Sequence[str]], fitted: Preprocessing) -> list[str]:
    """Say what `format_predictions` will not write as it was, which matters to a join."""
    places: dict[str, Sequence[str]] = {"The header": list(carried)}
    places["The prediction column"] = fitted.classes or []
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


def apart_from(own: list[str], names: list[str]) -> list[str]:
    """Return `names`, with a prefix on those that one of the `own` columns has too."""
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
    """Put an apostrophe before a cell that starts like a formula, or a spreadsheet would run it."""
    if text.startswith(_FORMULA_STARTS) and not _HARMLESS.fullmatch(text):
        return f"'{text}"
    return text


def _format_rows(rows: list[list[str]], separator: str) -> bytes:
    lines: list[str] = []
    # Told to end lines with LF, the `csv` of Python 3.11 leaves a cell with a lone CR unquoted.
    csv.writer(SimpleNamespace(write=lines.append), delimiter=separator).writerows(rows)
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines).encode()
