"""Categories as inputs, and identifiers, which are too many to be categories."""

from collections import Counter
from collections.abc import Hashable
from typing import Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Column, Floats, Indices
from trainer.data.columns.base import EMPTY, Encoded, Encoder, Fitting, LeftOut, remark
from trainer.data.columns.number import EMPTIED, FEWEST_ROWS
from trainer.data.formats.pictures.listed import names_pictures
from trainer.data.parsing.categories import (
    ABSENT,
    UNKNOWN,
    common_missing_words,
    commonest_first,
    count_values,
    declaring,
    look_up,
    merge_spellings,
)
from trainer.data.parsing.dates import CellReader
from trainer.data.spelling import name_key, value_key
from trainer.schema.data.table import ColumnKind
from trainer.signature import Block
from trainer.wording import listing, quoted

MAX_CATEGORIES = 100

_FEW_VALUES = 20


class CategoryEncoder(Encoder):
    """One-hot, followed by a flag for "any other" and one for "missing" if training saw any."""

    title: ClassVar[str] = "categorical"
    type: Literal["category"] = "category"
    column: str
    categories: list[str]
    flags_other: bool
    flags_missing: bool
    complete: bool = False
    """The training rows suggest that there are few other categories, if any."""

    @classmethod
    def fit(cls, column: Column, counts: Counter[str], rows: Indices) -> Self:
        # New ones are to be expected where many are rare, or where they take turns, as months do.
        rare = sum(count == 1 for count in counts.values())
        changes = int(np.count_nonzero(np.diff(column.take(rows).distinct()[1])))
        complete = 20 * rare < counts.total() and changes > 2 * len(counts)
        return cls(
            column=column.name,
            categories=sorted(commonest_first(counts)[:MAX_CATEGORIES]),
            flags_other=len(counts) > MAX_CATEGORIES,
            flags_missing=counts.total() < len(rows),
            complete=complete and 1 < len(counts) <= MAX_CATEGORIES,
        )

    @property
    def blocks(self) -> list[Block]:
        return [Block("category", len(self.categories) + self.flags_other + self.flags_missing)]

    def read(self, column: Column, reader: CellReader) -> Floats:
        """Each cell's index among the categories, or ABSENT, or UNKNOWN."""
        if column.values is not None:
            return column.values
        return look_up(column, self.categories).astype(np.float64)

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        indices = self.read(column, reader).astype(np.int64)
        known = np.flatnonzero(indices >= 0)
        out[indices[known], known] = 1
        if self.flags_other:
            out[len(self.categories)] = indices == UNKNOWN
        if self.flags_missing:
            out[-1] = indices == ABSENT
        if self.flags_other or not len(unseen := np.flatnonzero(indices == UNKNOWN)):
            return None
        return remark(column, unseen, "not seen in training, and read as no category")

    def mismatch(self, column: Column, reader: CellReader, series: bool) -> str | None:
        if not self.complete or len(column.lines) < FEWEST_ROWS:
            return None
        indices = self.read(column, reader)
        if (indices == ABSENT).all():
            return None if self.flags_missing else EMPTIED
        unseen = count_values(column, np.flatnonzero(indices == UNKNOWN))
        if series or len(unseen) < 2 or unseen.total() < max(FEWEST_ROWS, 9 * (indices >= 0).sum()):
            return None
        return (
            f"Nearly all values are new: {listing(commonest_first(unseen), most=5)}. "
            f"In training they were: {listing(self.categories, most=5)}."
        )

    def show(self, inputs: Encoded) -> str:
        names = [*self.categories, *["(other)"] * self.flags_other, ""]
        return names[inputs.argmax()] if inputs.any() else ""

    def detail(self) -> str:
        return f" ({len(self.categories)})"

    def leak_views(self, inputs: Encoded) -> list[NDArray[Any]]:
        return [inputs.argmax(axis=1) + inputs.any(axis=1)]

    def extended_by(self, new: Self) -> Self:
        known = set(map(value_key, self.categories))
        added = [text for text in new.categories if value_key(text) not in known]
        room = MAX_CATEGORIES - len(self.categories)
        update = {
            "categories": self.categories + added[:room],
            "flags_other": self.flags_other or new.flags_other or len(added) > room,
            "flags_missing": self.flags_missing or new.flags_missing,
            "complete": self.complete and new.complete and len(added) <= room,
        }
        return self.model_copy(update=update)

    def identity(self) -> Hashable:
        return name_key(self.column), self.type

    def input_names(self) -> list[Hashable]:
        flags = [("other",)] * self.flags_other + [("missing",)] * self.flags_missing
        return [*self.categories, *flags]


def suits(column: Column, fitting: Fitting) -> bool:
    return not mostly_unique(column, fitting)


def fit(column: Column, fitting: Fitting, declared: bool) -> CategoryEncoder | LeftOut | ColumnKind:
    counts = count_values(column, fitting.rows, verbatim=declared)
    if not counts:
        return EMPTY
    if not declared:
        # Alone, `null` has an input to itself as "missing". Not so beside empty cells.
        words = common_missing_words(column, fitting.rows, counts)
        if counts.total() + max(words.values(), default=0) < len(fitting.rows):
            counts += words
        counts = merge_spellings(column, counts, fitting.remarks)
    if len(counts) > MAX_CATEGORIES and fitting.embeds and fitting.normalize:
        return "embedding"
    if len(counts) > MAX_CATEGORIES:
        fitting.remarks.append(
            f"Column {quoted(column.name)} has {len(counts):,} categories; all but the "
            f"{MAX_CATEGORIES} commonest count as one."
        )
    return CategoryEncoder.fit(column, counts, fitting.rows)


def mostly_unique(column: Column, fitting: Fitting) -> bool:
    """Whether most training rows have a value of their own."""
    counts = fitting.value_counts(column)
    all_differ = len(counts) == len(fitting.sample) > _FEW_VALUES / 2
    return all_differ or len(counts) > max(_FEW_VALUES, counts.total() / 2)


def fit_identifier(column: Column, fitting: Fitting, declared: bool) -> LeftOut:
    reason = "most of its values differ, so it looks like an identifier"
    way_in = f"To use it, {declaring(column, 'category')} (or text)"
    if names_pictures(column):
        way_in = f"To learn from the pictures that it names, {declaring(column, 'image')}"
    return LeftOut(None if declared else f"{reason}. {way_in}", identifier=True)
