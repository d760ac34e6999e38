"""A column with a list of numbers in each cell, such as an embedding."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from trainer.data.cells import Column, Floats, Indices, Mask, evenly
from trainer.data.columns.base import EMPTY, Encoded, Encoder, Fitting, LeftOut, remark
from trainer.data.columns.number import NumberEncoder
from trainer.data.parsing.categories import declaring
from trainer.data.parsing.dates import CellReader
from trainer.data.parsing.numbers import LARGEST, has_value
from trainer.data.statistics.drift import ValueProfile
from trainer.errors import refuse
from trainer.signature import Block
from trainer.wording import counted

MAX_LENGTH = 2**16

_FEW_VALUES = 20
_MOST_SHOWN = 8
_CELLS_INSPECTED = 200
_VALUES_AT_ONCE = 2**20
_VALUES_FITTED = 2**23
_VALUES_PROFILED = 2**17
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_GAP = "null|None|nan|NaN"
# As JSON, Python or NumPy writes one. Lists within the list are joined.
_BETWEEN = r"[\s,\"\[\]]"
_VECTOR = rf"\[{_BETWEEN}*(?:(?:{_NUMBER}|{_GAP}){_BETWEEN}+)*(?:{_NUMBER}|{_GAP}){_BETWEEN}*\]"
_NO_ITEMS = r"\[\s*\]"


class VectorEncoder(Encoder):
    """An input for each place in the list, followed by a flag for "missing" if training saw any."""

    title: ClassVar[str] = "vector"
    type: Literal["vector"] = "vector"
    column: str
    elements: list[NumberEncoder] = Field(min_length=1)
    flags_missing: bool
    profile: ValueProfile | None

    @classmethod
    def fit(cls, column: Column, rows: Indices, normalize: bool) -> Self | None:
        """Fit an encoder to each place of the lists. None if none of `rows` holds a list."""
        filled = rows[_checked(column)[rows]]
        if not len(filled):
            return None
        length = int(np.bincount(_lengths(column.take(evenly(filled, _CELLS_INSPECTED)))).argmax())
        if length > MAX_LENGTH:
            reason = f"The lists have {length:,} numbers; the limit is {MAX_LENGTH:,}."
            raise refuse(column.place(int(filled[0])), reason)
        values = _sample(column, filled, length, _VALUES_FITTED)
        values[:, np.isnan(values).all(axis=0)] = 0
        return cls(
            column=column.name,
            elements=[NumberEncoder.fit("", each[~np.isnan(each)], normalize) for each in values.T],
            flags_missing=len(filled) < len(rows),
            profile=ValueProfile.fit(values[:: math.ceil(values.size / _VALUES_PROFILED)]),
        )

    @property
    def blocks(self) -> list[Block]:
        return [Block("number", len(self.elements)), *[Block("flag", 1)] * self.flags_missing]

    def encode(self, column: Column, reader: CellReader, out: Encoded) -> str | None:
        filled = _checked(column)
        for at, element in enumerate(self.elements):
            out[at] = element.standardized(np.array([np.nan]))
        gaps = np.zeros_like(filled) if self.flags_missing else ~filled
        for rows, values in _blocks(column, np.flatnonzero(filled), len(self.elements)):
            gaps[rows] = np.isnan(values).any(axis=1)
            for at, element in enumerate(self.elements):
                out[at, rows] = element.standardized(values[:, at])
        if self.flags_missing:
            out[-1] = ~filled
        if not gaps.any():
            return None
        return remark(column, np.flatnonzero(gaps), "with gaps, filled with the training medians")

    def mismatch(self, column: Column, reader: CellReader, series: bool) -> str | None:
        if not (self.profile and len(filled := np.flatnonzero(_checked(column)))):
            return None
        values = _sample(column, filled, len(self.elements), _VALUES_PROFILED)
        # The numbers of one list are a single row, however many they are.
        return self.profile.mismatch(values, series) if len(values) > 2 else None

    def show(self, inputs: Encoded) -> str:
        pairs = zip(self.elements[:_MOST_SHOWN], inputs.tolist(), strict=False)
        return " ".join(f"{element.restored(value):.3g}" for element, value in pairs)

    def detail(self) -> str:
        return f" ({len(self.elements)})"

    def leak_views(self, inputs: Encoded) -> list[NDArray[Any]]:
        return []

    def extended_by(self, new: Self) -> Self:
        return self if self.elements[0].extended_by(new.elements[0]) is self.elements[0] else new


def fit(column: Column, fitting: Fitting, declared: bool) -> VectorEncoder | LeftOut:
    return VectorEncoder.fit(column, fitting.rows, fitting.normalize) or EMPTY


def suits(column: Column, fitting: Fitting) -> bool:
    """Whether most cells list numbers, other than ranges such as `[0, 5]` or lists of ids."""
    sample = column.sample()
    sample = sample.take(evenly(np.flatnonzero(_filled(sample)), _CELLS_INSPECTED))
    lists = sample.take(np.flatnonzero(sample.matches(_VECTOR)))
    if 2 * len(lists.lines) <= len(sample.lines):
        return False
    lengths = np.bincount(_lengths(lists))
    if lengths.max() < 0.9 * len(lists.lines) and not lists.holds("."):
        return False
    distinct = len(lists.distinct()[0])
    return bool(lengths.argmax() != 2 or distinct > min(_FEW_VALUES, len(lists.lines) / 2))


def _filled(column: Column) -> Mask:
    return has_value(column) & ~column.matches(_NO_ITEMS)


def _checked(column: Column) -> Mask:
    """The cells that hold a list of numbers. The others must be missing."""
    filled = _filled(column)
    if (stray := filled & ~column.matches(_VECTOR)).any():
        way_out = f"Correct it or leave it empty, or {declaring(column, 'text')}."
        raise column.refuse(stray, f"is not a list of numbers such as [0.5, 2]. {way_out}")
    return filled


def _items(cells: pa.StringArray) -> pa.ListArray:
    for mark in ',"[]':
        cells = pc.replace_substring(cells, mark, " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(cells))


def _lengths(column: Column) -> Indices:
    return np.asarray(pc.list_value_length(_items(column.cells)), np.int64)


def _blocks(column: Column, rows: Indices, length: int) -> Iterator[tuple[Indices, Floats]]:
    """Some of `rows` at a time, with their numbers."""

    def marked(bad: Indices) -> Mask:
        return np.isin(np.arange(len(column.lines)), bad)

    step = _VALUES_AT_ONCE // length
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        lists = _items(column.cells.take(block))
        if (other := np.asarray(pc.list_value_length(lists)) != length).any():
            raise column.refuse(
                marked(block[other]),
                f"does not have the column's {counted(length, 'number')}. "
                f"Give every list that length, or {declaring(column, 'text')}.",
            )
        items = lists.flatten()
        items = pc.if_else(pc.is_in(items, pa.array(_GAP.split("|"))), "nan", items)
        values = np.array(items.cast(pa.float64())).reshape(-1, length)
        if (huge := (np.abs(values) > LARGEST).any(axis=1)).any():
            raise column.refuse(marked(block[huge]), f"has a number beyond {LARGEST:.1e}.")
        yield block, values


def _sample(column: Column, rows: Indices, length: int, most: int) -> Floats:
    """About `most` numbers, from all over `rows`."""
    blocks = _blocks(column, evenly(rows, max(3, most // length)), length)
    return np.concatenate([values for _, values in blocks])
