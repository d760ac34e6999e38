"""Turns the tags of sentences into a row for each word, or into CoNLL."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, BinaryIO

import numpy as np

from trainer.inference.prediction_table import apart_from, as_column
from trainer.tasks.base import Answers

Carried = Mapping[str, list[Any]]

CONLL = ".conll"
_SPACES = str.maketrans("\t\r\n", "   ")


def by_word(passes: Iterable[Answers], carried: Carried) -> Iterator[Answers]:
    """Give each word a row, with its sentence's number from 1 and the carried columns."""
    done = 0
    for answers in passes:
        sizes = list(map(len, answers["prediction"]))
        rows = slice(done, done := done + len(sizes))
        names = apart_from(["sentence", *answers], [*carried])
        columns = {
            "sentence": np.arange(rows.start, rows.stop) + 1,
            **{name: cells[rows] for name, cells in zip(names, carried.values(), strict=True)},
            **answers,
        }
        found = {name: _spread(as_column(cells), sizes) for name, cells in columns.items()}
        found["probability"] = np.array(found["probability"], np.float64)
        yield found


def _spread(cells: Any, sizes: list[int]) -> Any:
    if isinstance(cells, np.ndarray):
        return cells.repeat(sizes)
    pairs = zip(cells, sizes, strict=True)
    return [item for c, size in pairs for item in (c if isinstance(c, list) else [c] * size)]


def flattened(carried: Carried) -> dict[str, list[str]]:
    """All the texts of each column, whether its cells are texts or lists of them."""
    return {
        name: list(chain.from_iterable(c if isinstance(c, list) else [c] for c in cells))
        for name, cells in carried.items()
    }


def write_conll(file: BinaryIO, passes: Iterable[Answers], words: list[list[str]]) -> None:
    """Write each word and its tag on a line, and an empty line after each sentence."""
    tags = chain.from_iterable(answers["prediction"] for answers in passes)
    for sentence in zip(words, tags, strict=True):
        lines = (f"{word.translate(_SPACES)}\t{tag}\n" for word, tag in zip(*sentence, strict=True))
        file.write(f"{''.join(lines)}\n".encode())
