"""Ids as inputs: each becomes the number of its row in a table of learnt vectors."""

from collections import Counter
from collections.abc import Hashable
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field, model_validator

from trainer.data.cells import Column, Floats, Indices, are_missing, as_mask
from trainer.data.columns import category, number
from trainer.data.columns.base import EMPTY, Encoded, Encoder, Fitting, LeftOut, remark
from trainer.data.parsing.categories import codes_like_missing, declaring, look_up, merge_spellings
from trainer.data.parsing.dates import CellReader
from trainer.data.parsing.ids import (
    WHOLE,
    are_spread_as_ids,
    distinct_ids,
    is_a_measure,
    is_named_as_ids,
)
from trainer.data.spelling import name_key
from trainer.signature import Block
from trainer.wording import listing, quoted

MAX_IDS = 2**24 - 1
"""A float32 holds every row number exactly."""

_FEWEST_NAMED = 20
_FEWEST_UNNAMED = 100
"""Different numerals, in a column whose name does or does not say that they are ids."""
_MOST_SPELLINGS = 100_000
_FEWEST_TO_JUDGE = 100
"""The rows that it takes to judge a later file."""


class EmbeddingEncoder(Encoder):
    """Encodes an id as its place in `ids`, counted from 1. An id that is not there is 0."""

    title: ClassVar[str] = "embedding"
    type: Literal["embedding"] = "embedding"
    column: str
    count: int = Field(ge=1, le=MAX_IDS)
    ids: str
    """One on each line, as millions are slow to load as a list. The empty one is a missing cell."""
    any_spelling: bool = False
    """Whether they are words, which also match in another case or spacing."""
    complete: bool = False
    """The training rows suggest that few other ids exist."""

    @model_validator(mode="after")
    def _has_count_ids(self) -> Self:
        if self.ids.count("\n") + 1 != self.count:
            raise ValueError("count is not the number of ids")
        return self

    @property
    def blocks(self) -> list[Block]:
        return [Block("embedding", 1, rows=self.count + 1)]

    def known(self) -> pa.Array:
        return pc.split_pattern(pa.array([self.ids], pa.large_string()), "\n").flatten()

    def read(self, column: Column, reader: CellReader) -> Floats:
        """Each cell's row."""
        if column.values is not None:
            return column.values
        texts, indices = distinct_ids(column)
        return self._rows_of(texts)[indices].astype(np.float64)

    def _rows_of(self, texts: pa.Array) -> Indices:
        rows = _places(texts, known := self.known()) + 1
        if (missing := (rows == 0) & are_missing(texts)).any():
            rows[missing] = pc.index(known, "").as_py() + 1
        if self.any_spelling and len(others := np.flatnonzero((rows == 0) & ~missing)):
            cells = Column(Path(), self.column, texts.take(others), others)
            rows[others] = look_up(cells, known.to_pylist()).clip(min=-1) + 1
        return rows

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        out[0] = rows = self.read(column, reader)
        if not len(unseen := np.flatnonzero(rows == 0)):
            return None
        return remark(column, unseen, "not seen in training, and read as an unknown id")

    def mismatch(self, column: Column, reader: CellReader, series: bool) -> str | None:
        if series or not self.complete or len(column.lines) < _FEWEST_TO_JUDGE:
            return None
        if self.read(column, reader).any():
            return None
        if not column.present().any():
            return number.EMPTIED
        if len(new := column.cells.unique()) < _FEWEST_NAMED:  # a few newcomers
            return None
        return (
            f"All ids are new: {listing(new[:5].to_pylist())}. "
            f"In training they were like: {listing(self.known()[:5].to_pylist())}."
        )

    def show(self, inputs: Encoded) -> str:
        return self.known()[int(inputs[0]) - 1].as_py() if inputs[0] else "(unknown)"

    def detail(self) -> str:
        return f" ({self.count:,})"

    def leak_views(self, inputs: Encoded) -> list[NDArray[Any]]:
        # Scrambled, as rows are numbered in the order of the file, which may be sorted by label.
        return [inputs[:, 0].astype(np.uint32) * np.uint32(0x9E3779B1)]

    def extended_by(self, new: Self) -> Self:
        """Every earlier id keeps its row, and new ones follow."""
        offered = new.known()
        added = offered.filter(self._rows_of(offered) == 0)[: MAX_IDS - self.count]
        update = {
            "count": self.count + len(added),
            "ids": f"{self.ids}\n{_lines(added)}" if len(added) else self.ids,
            "complete": self.complete and new.complete,
        }
        return self.model_copy(update=update)

    def identity(self) -> Hashable:
        return name_key(self.column), self.type


def suits(column: Column, fitting: Fitting) -> bool:
    """Whether the column's texts repeat, and are more than one-hot inputs can take."""
    if not _may_infer(column, fitting):
        return False
    return len(fitting.value_counts(column)) > category.MAX_CATEGORIES and _repeat(column, fitting)


def suits_numerals(column: Column, fitting: Fitting) -> bool:
    """Whether a numeric column holds ids that repeat."""
    if not _may_infer(column, fitting):
        return False
    named = is_named_as_ids(column.name)
    if column.ticks is not None or (not named and is_a_measure(column.name)):
        return False
    sample = column.take(fitting.sample)
    if not sample.take(np.flatnonzero(sample.present())[:100]).matches(WHOLE).all():
        return False  # as most numeric columns are, which spares them the rest
    if len(fitting.value_counts(column)) <= (_FEWEST_NAMED if named else _FEWEST_UNNAMED):
        return False
    if not sample.matches(WHOLE)[sample.present()].all() or not _repeat(column, fitting):
        return False
    if named:
        return True
    trained = column.take(fitting.rows)
    texts, indices = distinct_ids(trained.take(np.flatnonzero(trained.matches(WHOLE))))
    return are_spread_as_ids(np.asarray(texts.cast(pa.int64()))[indices])


def _may_infer(column: Column, fitting: Fitting) -> bool:
    return fitting.embeds and fitting.normalize and column is not fitting.time


def _repeat(column: Column, fitting: Fitting) -> bool:
    """Whether a value has two rows or more on average. In a sample, millions of ids never do."""
    if not category.mostly_unique(column, fitting):
        return True
    counts = fitting.value_counts(column)
    if len(fitting.sample) == len(fitting.rows) or len(counts) == counts.total():
        return False
    cells = column.cells.take(fitting.rows[column.present()[fitting.rows]])
    return bool(2 * pc.count_distinct(cells).as_py() <= len(cells))


def fit(column: Column, fitting: Fitting, declared: bool) -> EmbeddingEncoder | LeftOut:
    ids, counts = _count_ids(column.take(fitting.rows))
    if len(ids) == 1 and not ids[0].as_py():
        return EMPTY
    complete = bool(100 * np.count_nonzero(counts == 1) < counts.sum())
    if len(ids) > MAX_IDS:
        fitting.remarks.append(
            f"Column {quoted(column.name)} has {len(ids):,} ids; all but the {MAX_IDS:,} "
            "commonest count as unknown."
        )
        ids = ids.take(np.sort(np.argsort(-counts, kind="stable")[:MAX_IDS]))
    any_spelling = not declared and len(ids) <= _MOST_SPELLINGS and _are_words(ids)
    if any_spelling:
        spellings = Counter(dict(zip(ids.to_pylist(), counts.tolist(), strict=True)))
        ids = pa.array(merge_spellings(column, spellings, fitting.remarks))
    elif not declared and number.suits(column, fitting):
        fitting.remarks.append(
            f"Column {quoted(column.name)} is read as ids, with a learnt vector each. "
            f"If they are amounts, {declaring(column, 'number')}."
        )
    return EmbeddingEncoder(
        column=column.name,
        count=len(ids),
        ids=_lines(ids),
        any_spelling=any_spelling,
        complete=complete,
    )


def _count_ids(column: Column) -> tuple[pa.Array, Indices]:
    """The different ids in the order of their first rows, and the number of rows of each."""
    texts, indices = distinct_ids(column)
    missing = are_missing(texts)
    if missing.any() and codes_like_missing({*texts[:1000].to_pylist(), "NA"}):
        missing &= ~as_mask(pc.equal(texts, "NA"))
    merged = pc.if_else(missing, "", texts).dictionary_encode()
    return merged.dictionary, np.bincount(np.asarray(merged.indices)[indices])


def _are_words(ids: pa.Array) -> bool:
    """Whether few have a digit. Made-up codes such as `aB3` and `Ab3` differ by their case."""
    return bool(as_mask(pc.match_substring_regex(ids, r"\d")).mean() < 0.1)


def _places(texts: pa.Array, known: pa.Array) -> Indices:
    """Each text's index in `known`, or -1. The shorter of the two is hashed."""
    texts = texts.cast(known.type)
    if 2 * len(texts) < len(known):
        found = np.flatnonzero(as_mask(pc.is_in(known, texts)))
        return np.append(found, -1)[_indices(texts, known.take(found))]
    return _indices(texts, known)


def _indices(texts: pa.Array, known: pa.Array) -> Indices:
    return np.array(pc.index_in(texts, known).fill_null(-1), np.int64)


def _lines(ids: pa.Array) -> str:
    whole = pa.LargeListArray.from_arrays([0, len(ids)], ids.cast(pa.large_string()))
    return str(pc.binary_join(whole, pa.scalar("\n", pa.large_string()))[0].as_py())
