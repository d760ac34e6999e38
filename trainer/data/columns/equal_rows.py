"""Finds the rows of tables that have equal inputs, however their cells are spelt."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.cells import Floats, Indices, Table
from trainer.data.columns.base import Encoder
from trainer.data.copies import (
    Values,
    chance_of_each,
    comparable_texts,
    number_copies,
    repeat_by_chance,
)
from trainer.data.parsing.dates import CellReader
from trainer.data.parsing.ids import distinct_ids
from trainer.data.parsing.truth import read_truth
from trainer.data.parsing.units import fit_notation, read_numbers
from trainer.data.spelling import value_key

Compared = Mapping[str, str]
"""The names of the input columns, each with the type of its encoder."""


def compared_columns(encoders: Sequence[Encoder]) -> dict[str, str]:
    """The input columns' names, each with the type of its encoder."""
    return {encoder.column: encoder.type for encoder in encoders}


@dataclass(frozen=True)
class ComparedRows:
    """Some rows of a table, as values that are equal for copies."""

    table: Table
    reader: CellReader
    rows: Indices
    encoders: Sequence[Encoder]
    """They know how the training file wrote its numbers and dates."""

    @cached_property
    def _by_column(self) -> dict[str, Encoder]:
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
        own = encoder and encoder.type == kind and kind in ("number", "date")
        if encoder and own and (values := encoder.read(column, self.reader)) is not None:
            return values[self.rows]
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
            case "embedding":
                ids, which = distinct_ids(column.take(self.rows))
                return ids.cast(pa.large_string()).take(which)
        return comparable_texts(column.cells.take(self.rows))

    def _chances(self, name: str, kind: str) -> Floats:
        values = self._values(name, kind)
        if kind != "words":
            return chance_of_each(values)
        # Nobody writes another's sentence by chance, but many write none.
        empty = np.asarray(pc.equal(values, ""), np.float64)
        return empty * float(empty.mean())
