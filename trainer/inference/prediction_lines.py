"""Writes a task's answers as JSON Lines, which keeps every text as it is."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from trainer.inference.prediction_table import apart_from, as_column
from trainer.tasks.base import Answers


def write_lines(
    file: BinaryIO, passes: Iterable[Answers], carried: Mapping[str, list[str]]
) -> None:
    """Write an object for each example: the carried columns as text, and then the answers."""
    done = 0
    for answers in passes:
        own = [as_column(values) for values in answers.values()]
        rows = slice(done, done := done + len(own[0]))
        names = [*apart_from(list(answers), list(carried)), *answers]
        for row in zip(*(texts[rows] for texts in carried.values()), *own, strict=True):
            record = dict(zip(names, row, strict=True))
            file.write(f"{json.dumps(record, ensure_ascii=False, default=_plain)}\n".encode())


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
