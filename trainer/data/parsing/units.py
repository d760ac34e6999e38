"""Reads numbers that are written with a unit, such as `$1,039.37`, `12%` and `39.1 mm`."""

import re
import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from trainer.data.cells import Column, Floats, as_mask
from trainer.data.parsing.durations import Duration, is_duration
from trainer.data.parsing.numbers import NumberReader, has_value, split_units
from trainer.data.saved import Saved
from trainer.wording import quoted


class Unit(Saved):
    """The notation of numbers that all have one unit, and are read without it."""

    type: Literal["unit"] = "unit"
    symbol: str

    @classmethod
    def fit(cls, column: Column) -> Self | None:
        """Find the unit of most cells that are not missing. None if there is none."""
        sample = column.sample()
        tally = split_units(sample.cells)[1].value_counts()
        counts: Counter[str] = Counter()
        for unit, count in zip(tally.field(0).to_pylist(), tally.field(1).to_pylist(), strict=True):
            counts[_unit_key(unit)] += count
        symbol = max(sorted(counts.keys() - {""}), key=counts.__getitem__, default="")
        if 2 * counts[symbol] <= has_value(sample).sum() or not symbol:
            return None
        return cls(symbol=symbol)

    def read(self, column: Column, numbers: NumberReader, way_out: str = "") -> Floats:
        if column.values is not None:
            return column.values
        bare, units = split_units(column.cells)
        spellings = [text for text in units.unique().to_pylist() if _unit_key(text) == self.symbol]
        own = as_mask(pc.is_in(units, pa.array(spellings, pa.string())))
        none = as_mask(pc.equal(units, ""))
        unit = quoted(self.symbol)
        if (other := has_value(column) & ~own & ~none).any():
            raise column.refuse(other, f"has another unit than {unit}. Convert it{way_out}.")
        values = numbers.read(replace(column, cells=bare), way_out)
        # A spreadsheet stores 12% as 0.12, and 900 beside 5k is not 900k. Money has no such doubt.
        is_money = unicodedata.category(self.symbol[-1]) == "Sc"
        in_doubt = self.symbol == "%" or (own.any() and not is_money)
        if in_doubt and (lacking := none & (np.nan_to_num(values) != 0)).any():
            raise column.refuse(lacking, f"lacks the column's unit, {unit}. Add it{way_out}.")
        return values


Notation = Annotated[Unit | Duration, Field(discriminator="type")]
"""How a column writes its numbers, if they are not plain."""


def fit_notation(column: Column, numbers: NumberReader) -> Notation | None:
    """Find how a column writes its numbers. None if they are plain."""
    if not numbers.is_numeric(column) and is_duration(column):
        return Duration.fit(column)
    return Unit.fit(column)


def read_numbers(
    column: Column, numbers: NumberReader, notation: Notation | None, way_out: str = ""
) -> Floats:
    """Parse a column of numbers in its notation."""
    return notation.read(column, numbers, way_out) if notation else numbers.read(column, way_out)


def _unit_key(unit: str) -> str:
    """Equal for `year` and `years`, but not for `m` and `ms`."""
    return re.sub(r"(?<=[a-z]{2})s$", "", unicodedata.normalize("NFKC", unit))
