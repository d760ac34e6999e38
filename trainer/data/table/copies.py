"""Finds the rows of tables that have equal inputs, however their cells are spelt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.copies import (
    Values,
    chance_of_each,
    comparable_texts,
    number_copies,
    repeat_by_chance,
)
from trainer.data.spelling import value_key
from trainer.data.table.cells import Floats, Indices, Table
from trainer.data.table.date_encoder import DateEncoder
from trainer.data.table.dates import CellReader
from trainer.data.table.encoders import NumberEncoder
from trainer.data.table.features import ColumnEncoder
from trainer.data.table.truth import read_truth
from trainer.data.table.units import fit_notation, read_numbers

Compared = Mapping[str, str]
"""The names of the input columns, each with the type of its encoder."""


def compared_columns(encoders: Sequence[ColumnEncoder]) -> dict[str, str]:
    return {encoder.column: encoder.type for encoder in encoders}


@dataclass(frozen=True)
class Rows:
    """Some rows of a table."""

    table: Table
    reader: CellReader
    rows: Indices
    encoders: Sequence[ColumnEncoder]
    """They know how the training file wrote its numbers and dates."""

    @cached_property
    def _by_column(self) -> dict[str, ColumnEncoder]:
        return {encoder.column: encoder for encoder in self.encoders}

    def columns(self, compared: Compared) -> Iterator[Values]:
        return (self._values(name, kind) for name, kind in compared.items())

    def number_copies(self, compared: Compared) -> Indices:
        return number_copies(self.columns(compared), len(self.rows))

    def repeat_by_chance(self, groups: Indices, compared: Compared) -> bool:
        return repeat_by_chance(groups, (self._chances(*each) for each in compared.items()))

    def _values(self, name: str, kind: str) -> Values:
        column = self.table.find(name) or self.table.named(name, "data.path")
        encoder = self._by_column.get(name)
        if isinstance(encoder, NumberEncoder | DateEncoder) and encoder.type == kind:
            return encoder.read(column, self.reader)[self.rows]
        match kind:
            case "number":
                notation = fit_notation(column, self.reader)
                return read_numbers(column, self.reader, notation)[self.rows]
            case "boolean":
                return read_truth(column)[self.rows]
            case "date":
                return self.reader.read_dates(column)[0][self.rows]
            case "category":
                texts, indices = column.take(self.rows).distinct()
                return pa.array(map(value_key, texts.to_pylist()), pa.large_string()).take(indices)
        return comparable_texts(column.cells.take(self.rows))

    def _chances(self, name: str, kind: str) -> Floats:
        values = self._values(name, kind)
        if kind != "words":
            return chance_of_each(values)
        # Nobody writes another's sentence by chance, but many write none.
        empty = np.asarray(pc.equal(values, ""), np.float64)
        return empty * float(empty.mean())
