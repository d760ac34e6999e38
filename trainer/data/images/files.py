"""Pictures that are a file each."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import PIL
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.answers import Answers
from trainer.data.images.decode import (
    Header,
    PictureError,
    Pixels,
    Shape,
    read_distinct_values,
    read_header,
    read_pixels,
)
from trainer.data.images.features import Levels
from trainer.data.table.cells import Floats, Indices
from trainer.errors import InputError, Problem
from trainer.wording import counted, printable

_BROKEN_NAMED = 20
_MOST_THREADS = 8
_LEAST_BYTES_EACH = 2**14  # keeps a block of tiny pictures to a thousand tasks

Result = TypeVar("Result")


@dataclass(frozen=True)
class PictureFiles:
    path: Path
    files: list[Path]
    carried: dict[str, list[str]]
    """What names each picture among the predictions."""
    labels: Callable[[], Answers]
    column: str | None = None
    """Of the paths, if a table lists them."""
    place: Callable[[int], str] | None = None
    """Where it does so."""
    _headers: dict[int, Header] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.files)

    def survey(self, rows: Indices) -> Indices:
        """Each picture's channels, height and width, from its header."""
        return np.array([header[:3] for header in self._read_headers(rows)], np.int64)

    def depths(self, rows: Indices) -> NDArray[np.str_]:
        return np.array([header.depth for header in self._read_headers(rows)])

    def distinct_values(self, rows: Indices) -> list[Floats]:
        """Of pictures of more than 8 bits."""
        return self._read_each(read_distinct_values, rows.tolist())

    def store(self, rows: Indices, shape: Shape, levels: Levels | None) -> cache.Stored:
        def identity() -> object:
            return PIL.__version__, levels, [cache.file_digest(self.files[row]) for row in rows]

        size = sum(self.files[row].stat().st_size for row in rows)
        blocks = self._decoded(rows, shape, levels)
        return cache.store((len(rows), *shape), np.uint8, blocks, identity, size)

    def _read_headers(self, rows: Indices) -> list[Header]:
        new = [row for row in rows.tolist() if row not in self._headers]
        self._headers.update(zip(new, self._read_each(read_header, new), strict=True))
        return [self._headers[row] for row in rows.tolist()]

    def _read_each(self, read: Callable[[Path], Result], rows: list[int]) -> list[Result]:
        broken: list[Problem] = []
        with warnings.catch_warnings(action="ignore"):
            results = [self._attempt(read, broken, row) for row in rows]
        _refuse_broken(broken, self.path)
        return [result for result in results if result is not None]

    def _decoded(self, rows: Indices, shape: Shape, levels: Levels | None) -> Iterator[Pixels]:
        broken: list[Problem] = []
        decode = partial(self._attempt, partial(read_pixels, shape=shape, levels=levels), broken)
        threads = min(_MOST_THREADS, os.cpu_count() or 1)
        with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
            for block in cache.in_blocks(rows, max(math.prod(shape), _LEAST_BYTES_EACH)):
                pictures = [pixels for pixels in pool.map(decode, block) if pixels is not None]
                if not broken:
                    yield np.stack(pictures)
        _refuse_broken(sorted(broken, key=lambda problem: problem.subject), self.path)

    def _attempt(
        self, read: Callable[[Path], Result], broken: list[Problem], row: int
    ) -> Result | None:
        try:
            return read(self.files[row])
        except PictureError as error:
            listed = f" It is named in {self.place(row)}." if self.place else ""
            broken.append(Problem(printable(str(self.files[row])), f"{error}{listed}"))
            return None


def _refuse_broken(broken: list[Problem], path: Path) -> None:
    if more := broken[_BROKEN_NAMED:]:
        rest = Problem(str(path), f"{counted(len(more), 'more picture')} cannot be used either.")
        raise InputError(*broken[:_BROKEN_NAMED], rest)
    if broken:
        raise InputError(*broken)
