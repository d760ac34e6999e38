"""Pictures that are a file each."""

import math
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import PIL

from trainer.data import cache
from trainer.data.answers import Answers
from trainer.data.images.decode import PictureError, Pixels, Shape, read_header, read_pixels
from trainer.data.table.cells import Indices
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

    def __len__(self) -> int:
        return len(self.files)

    def survey(self, rows: Indices) -> Indices:
        """Each picture's channels, height and width, from its header."""
        broken: list[Problem] = []
        with warnings.catch_warnings(action="ignore"):
            headers = [self._attempt(read_header, broken, row) for row in rows.tolist()]
        _refuse_broken(broken, self.path)
        return np.array(headers, np.int64)

    def store(self, rows: Indices, shape: Shape) -> cache.Stored:
        def identity() -> object:
            return PIL.__version__, [cache.file_digest(self.files[row]) for row in rows]

        size = sum(self.files[row].stat().st_size for row in rows)
        return cache.store(
            (len(rows), *shape), np.uint8, self._decoded(rows, shape), identity, size
        )

    def _decoded(self, rows: Indices, shape: Shape) -> Iterator[Pixels]:
        broken: list[Problem] = []
        decode = partial(self._attempt, partial(read_pixels, shape=shape), broken)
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
