"""Examples as they were read from a file, before anything is fitted or encoded."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.cells import Column, Indices, Table
from trainer.data.parsing.dates import CellReader
from trainer.data.parsing.numbers import NumberReader
from trainer.errors import refuse

MAX_CLASSES = 1_000


@dataclass(frozen=True)
class LabelCells:
    """The labels of some examples, as their file holds them."""

    columns: Sequence[Column]
    """One, or for multilabel one for each class."""
    numbers: NumberReader
    classes_because: str | None = None
    """Why they are classes whatever they look like, unless a task is set."""
    verbatim: bool = False
    """No two spellings are one class, and none stands for a missing label."""
    array: NDArray[Any] | None = None
    """If each label is several numbers. Then `column` serves only to name places."""
    flags: NDArray[np.uint8] | None = None
    """If `array` is rows of 0s and 1s. Then `column` has the place of each row's first 1."""

    @property
    def column(self) -> Column:
        return self.columns[0]

    @classmethod
    def of(cls, column: Column, because: str | None = None, verbatim: bool = False) -> Self:
        return cls([column], reader_of(column), because, verbatim)

    @classmethod
    def of_array(cls, path: Path, values: NDArray[Any], because: str | None = None) -> Self:
        """Take the labels of an array with an example along its first axis."""
        if values.ndim == 1:
            # By this name, a long run of integers is taken for classes, and one of floats is not.
            name = "target" if values.dtype.kind == "f" else "label"
            return cls.of(column_of_array(path, name, values), because)
        if values.ndim > 2 or not np.isin(values, (0, 1)).all():
            return replace(cls.of_array(path, np.zeros(len(values))), array=values)
        if values.shape[1] > MAX_CLASSES:
            reason = f"The labels have {values.shape[1]:,} classes; the limit is {MAX_CLASSES:,}."
            raise refuse(str(path), reason)
        first = cls.of_array(path, values.argmax(axis=1), "the labels are one-hot")
        return replace(first, array=values, flags=np.ascontiguousarray(values, np.uint8))

    def not_one_hot(self) -> NDArray[np.intp]:
        """The rows of `flags` with no class or several."""
        return np.flatnonzero([] if self.flags is None else self.flags.sum(axis=1) != 1)


class Examples(ABC):
    """The examples at one path, whose inputs may not be decoded yet."""

    path: Path
    no_columns: ClassVar[str] = "has no columns"
    """Ends the refusal of a key that names a column."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    def origins(self) -> Indices:
        """Each example's line or index in its file."""
        return np.arange(len(self))

    def has_column(self, name: str) -> bool:
        return False

    def column(self, name: str, key: str) -> tuple[Column, CellReader]:
        """The column that `data.group`, `data.time` or `data.weight` names, and its parser."""
        raise refuse(key, f"It names a column, and {self.path} {self.no_columns}.")


class TableExamples(Examples):
    """An example in each row of a table."""

    def __init__(self, table: Table, reader: CellReader) -> None:
        self.path, self.table, self.reader = table.path, table, reader

    def __len__(self) -> int:
        return len(self.table)

    @property
    def origins(self) -> Indices:
        return self.table.lines

    def files(self, rows: Indices) -> NDArray[np.object_] | None:
        """The name of each row's file, if the table has several."""
        if not (parts := self.table.any_column.parts):
            return None
        folder = os.path.commonpath([part.path.parent for part in parts])
        names = np.array([str(part.path.relative_to(folder)) for part in parts], object)
        return names[np.searchsorted([part.first_row for part in parts], rows, "right") - 1]

    def has_column(self, name: str) -> bool:
        return self.table.find(name) is not None

    def column(self, name: str, key: str) -> tuple[Column, CellReader]:
        return self.table.find(name) or self.table.named(name, key), self.reader

    def text_of(self, left_out: Iterable[Column | None]) -> dict[str, list[str]]:
        """The cells of all other columns, by name."""
        names = {column.name for column in left_out if column}
        others = (column for column in self.table.columns.values() if column.name not in names)
        return {column.name: column.cells.to_pylist() for column in others}


E = TypeVar("E", bound=Examples)


@dataclass(frozen=True, eq=False)
class Selection(Generic[E]):
    """Some rows of `Examples`, such as one split, with what is known of each but its inputs."""

    examples: E
    rows: Indices
    labels: NDArray[Any] | None = None
    """Parsed, and not yet scaled."""
    weights: NDArray[np.float32] | None = None
    copies: Indices | None = None
    """A number that each shares with its copies, if those must stay in one split."""
    whole: "Selection[E] | None" = None
    """What it was drawn from."""
    folds: Indices | None = None
    """Of the training split under `data.fold=all`: the fold of each."""

    @classmethod
    def all_of(cls, examples: E) -> Self:
        return cls(examples, np.arange(len(examples)))

    @property
    def origins(self) -> Indices:
        return self.examples.origins[self.rows]

    def take(self, places: Indices) -> "Selection[E]":
        def part(values: NDArray[Any] | None) -> NDArray[Any] | None:
            return None if values is None else values[places]

        labels, weights, copies = map(part, (self.labels, self.weights, self.copies))
        return Selection(self.examples, self.rows[places], labels, weights, copies, whole=self)


def column_of_array(path: Path, name: str, values: NDArray[Any]) -> Column:
    """A vector as cells of text, so that the rules for a table's columns apply to it."""
    kind = values.dtype.kind
    if kind in "SU":
        texts = np.strings.decode(values, "utf-8", "replace") if kind == "S" else values
        cells = pa.array([text.strip() for text in texts.tolist()], pa.string())
    elif kind == "M":
        cells = pa.array(values.astype(np.int64), mask=np.isnat(values)).cast(pa.string())
    else:
        native = values.astype(np.float64 if kind == "f" else values.dtype.newbyteorder("="))
        cells = pa.array(native).cast(pa.string())
    return Column(path, name, cells.fill_null(""), np.arange(len(values)), "index")


def column_of_values(path: Path, name: str, values: NDArray[Any]) -> Column:
    """As `column_of_array`, for groups, times or weights: a flag is 0 or 1, and a NaN is empty."""
    column = column_of_array(
        path, name, values.astype(np.uint8) if values.dtype == bool else values
    )
    if values.dtype.kind == "f":
        return replace(column, cells=pc.if_else(np.isnan(values), "", column.cells))
    return column


def reader_of(column: Column) -> CellReader:
    """The parser of a column that belongs to no table."""
    return CellReader(Table(column.path, {column.name: column}, column.lines), "point", "auto")
