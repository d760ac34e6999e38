"""A model's outputs as a table, in the label's own terms."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.preprocessing import Preprocessing
from trainer.wording import quoted

_CELLS_AT_ONCE = 2**16
_DIGITS = 7  # what float32 holds
_FORMULA_STARTS = ("=", "+", "-", "@")
# A sign followed by no operator, name or bracket computes nothing.
_HARMLESS = re.compile(r"[-+][\d., ]*(?:[eE][-+]?\d+|%)?|[-+=@]+")


def format_predictions(
    outputs: NDArray[Any],
    carried: Mapping[str, list[str]],
    fitted: Preprocessing,
    separator: str = ",",
    show: Callable[[str], str] = str,
    header: bool = True,
) -> Iterator[bytes]:
    """Blocks of UTF-8: the carried columns, `prediction`, and a probability for each class.

    `show` is applied to all text from the user's files.
    """

    def cell(text: str) -> str:
        return not_a_formula(show(text))

    own = ["prediction", *(f"probability_{name}" for name in fitted.classes or [])]
    if header:
        yield _format_rows([list(map(cell, _apart_from(own, list(carried)) + own))], separator)
    classes = [cell(name) for name in fitted.classes or []]
    step = max(1, _CELLS_AT_ONCE // (len(carried) + len(own)))
    for start in range(0, len(outputs), step):
        rows = slice(start, start + step)
        block = outputs[rows].astype(np.float64)
        columns = [[cell(text) for text in texts[rows]] for texts in carried.values()]
        if fitted.task_type == "multilabel":
            present = (compress(fitted.classes or [], row) for row in (block > 0).tolist())
            columns.append([cell(_joined(list(names))) for names in present])
            columns += _probability_columns(np.exp(-np.logaddexp(0, -block)))
        else:
            columns += _class_columns(block, classes) if classes else _number_columns(block, fitted)
        yield _format_rows([list(row) for row in zip(*columns, strict=True)], separator)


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


def _class_columns(logits: NDArray[np.float64], classes: list[str]) -> list[list[str]]:
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    probabilities = weights / weights.sum(axis=1, keepdims=True)
    predicted = [classes[at] for at in logits.argmax(axis=1).tolist()]
    return [predicted, *_probability_columns(probabilities)]


def _probability_columns(probabilities: NDArray[np.float64]) -> list[list[str]]:
    return [[f"{value:.{_DIGITS}g}" for value in column] for column in probabilities.T.tolist()]


def _joined(names: list[str]) -> str:
    """A row's classes, as a label column may hold them."""
    if any(";" in name for name in names):
        return json.dumps(names, ensure_ascii=False)
    return ";".join(names)


def _number_columns(outputs: NDArray[np.float64], fitted: Preprocessing) -> list[list[str]]:
    values = outputs[:, 0] * fitted.target_scale + fitted.target_mean
    # Digits are counted from the label's spread, which may be far smaller than its mean.
    decimals = _DIGITS - math.floor(math.log10(fitted.target_scale))
    return [[repr(round(value, decimals)) for value in values.tolist()]]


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
