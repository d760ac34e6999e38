"""What all pictures offer a reader, and pictures that are a file each."""

import math
import os
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import PIL
from numpy.typing import NDArray

from trainer.data import cache
from trainer.data.cells import Column, Floats, Indices
from trainer.data.examples import Examples, LabelCells, TableExamples
from trainer.data.formats.pictures.decode import (
    PictureError,
    PictureHeader,
    Pixels,
    Shape,
    read_distinct_values,
    read_header,
    read_pixels,
)
from trainer.data.formats.pictures.deep import Levels
from trainer.data.formats.pictures.framing import Framing
from trainer.data.memory import MOST_THREADS
from trainer.data.parsing.dates import CellReader
from trainer.errors import InputError, Problem
from trainer.wording import counted, printable

_BROKEN_NAMED = 20
_LEAST_BYTES_EACH = 2**14  # keeps a block of tiny pictures to a thousand tasks

Result = TypeVar("Result")


class Pictures(Examples):
    """Pictures that are decoded only once their size is chosen."""

    no_columns = "is no table. List the pictures in one, with a column of paths beside this one"
    carried: dict[str, list[str]]
    """What names each picture among the predictions."""
    labels: Callable[[], LabelCells]
    path_column: str | None = None
    """If a table lists them."""

    @abstractmethod
    def survey(self, rows: Indices) -> Indices:
        """Each picture's channels, height and width, without decoding it."""

    @abstractmethod
    def store(
        self, rows: Indices, shape: Shape, levels: Levels | None, framing: Framing | None = None
    ) -> cache.HashedArray:
        """Decode pictures, into memory or the cache."""

    def has_labels(self) -> bool:
        """Whether they come with classes, so that no key has to name a label."""
        return False

    def depths(self, rows: Indices) -> NDArray[np.str_]:
        """Each picture's `Depth`."""
        return np.broadcast_to(np.array("bytes"), len(rows))

    def distinct_values(self, rows: Indices) -> list[Floats]:
        """A sample of the values of each picture of more than 8 bits."""
        return []


@dataclass(eq=False)
class PictureFiles(Pictures):
    """Pictures that are a file each."""

    path: Path
    files: list[Path]
    carried: dict[str, list[str]]
    labels: Callable[[], LabelCells]
    path_column: str | None = None
    listed_in: TableExamples | None = None
    in_class_folders: bool = False
    _headers: dict[int, PictureHeader] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.files)

    @property
    def origins(self) -> Indices:
        return self.listed_in.origins if self.listed_in else super().origins

    def has_labels(self) -> bool:
        return self.in_class_folders

    def has_column(self, name: str) -> bool:
        return bool(self.listed_in and self.listed_in.has_column(name))

    def column(self, name: str, key: str) -> tuple[Column, CellReader]:
        return self.listed_in.column(name, key) if self.listed_in else super().column(name, key)

    def survey(self, rows: Indices) -> Indices:
        return np.array([header[:3] for header in self._read_headers(rows)], np.int64)

    def depths(self, rows: Indices) -> NDArray[np.str_]:
        return np.array([header.depth for header in self._read_headers(rows)])

    def distinct_values(self, rows: Indices) -> list[Floats]:
        return self._read_each(read_distinct_values, rows.tolist())

    def store(
        self, rows: Indices, shape: Shape, levels: Levels | None, framing: Framing | None = None
    ) -> cache.HashedArray:
        def identity() -> object:
            digests = [cache.file_digest(self.files[row]) for row in rows]
            return PIL.__version__, levels, framing, digests

        size = sum(self.files[row].stat().st_size for row in rows)
        blocks = self._decoded(rows, shape, levels, framing)
        return cache.store((len(rows), *shape), np.uint8, blocks, identity, size)

    def _read_headers(self, rows: Indices) -> list[PictureHeader]:
        new = [row for row in rows.tolist() if row not in self._headers]
        self._headers.update(zip(new, self._read_each(read_header, new), strict=True))
        return [self._headers[row] for row in rows.tolist()]

    def _read_each(self, read: Callable[[Path], Result], rows: list[int]) -> list[Result]:
        broken: list[Problem] = []
        with warnings.catch_warnings(action="ignore"):
            results = [self.attempt(read, broken, row) for row in rows]
        refuse_broken(broken, self.path)
        return [result for result in results if result is not None]

    def _decoded(
        self, rows: Indices, shape: Shape, levels: Levels | None, framing: Framing | None
    ) -> Iterator[Pixels]:
        broken: list[Problem] = []
        read = partial(read_pixels, shape=shape, levels=levels, framing=framing)
        decode = partial(self.attempt, read, broken)
        with decoding_threads() as pool:
            for block in cache.in_blocks(rows, max(math.prod(shape), _LEAST_BYTES_EACH)):
                pictures = [pixels for pixels in pool.map(decode, block) if pixels is not None]
                if not broken:
                    yield np.stack(pictures)
        refuse_broken(sorted(broken, key=lambda problem: problem.subject), self.path)

    def attempt(
        self, read: Callable[[Path], Result], broken: list[Problem], row: int
    ) -> Result | None:
        """Read one file, or add to `broken` why that failed."""
        try:
            return read(self.files[row])
        except PictureError as error:
            place = self.listed_in and self.listed_in.table.any_column.row_place(row)
            listed = f" It is named in {place}." if place else ""
            broken.append(Problem(printable(str(self.files[row])), f"{error}{listed}"))
            return None


@contextmanager
def decoding_threads() -> Iterator[ThreadPoolExecutor]:
    """Start threads that decode pictures, with Pillow's warnings silenced."""
    threads = min(MOST_THREADS, os.cpu_count() or 1)
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(threads) as pool:
        yield pool


def refuse_broken(broken: list[Problem], path: Path) -> None:
    if more := broken[_BROKEN_NAMED:]:
        rest = Problem(str(path), f"{counted(len(more), 'more picture')} cannot be used either.")
        raise InputError(*broken[:_BROKEN_NAMED], rest)
    if broken:
        raise InputError(*broken)
