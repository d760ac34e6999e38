"""Encodes a table's inputs. Those of a large table are made a block of rows at a time."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from trainer.data import cache
from trainer.data.cells import Column, Indices, Table, raise_shortened, shortened
from trainer.data.columns.base import Encoded, Encoder
from trainer.data.columns.table import TableFeatures
from trainer.data.parsing.dates import CellReader
from trainer.errors import Problems, refuse

MAX_VALUES = 2**34
_BLOCK_VALUES = 2**22
_FEWEST_BLOCK_ROWS = 1024


class Matrix:
    """The encoded inputs of a table. Making one checks every cell, and adds to `notices`."""

    def __init__(
        self, features: TableFeatures, table: Table, reader: CellReader, notices: list[str]
    ) -> None:
        (self.width,) = features.shape
        if self.width * len(table) > MAX_VALUES:
            raise refuse(
                str(table.path),
                f"{len(table):,} rows of {self.width:,} inputs are more than the limit of "
                f"{MAX_VALUES:,} values. Use fewer rows, or list columns in data.ignore.",
            )
        self._reader = reader
        self._held = 4 * self.width * len(table) <= cache.IN_MEMORY_BYTES
        shape = self.width, len(table)
        # What is too large to hold is all written to one cell: only the checks are wanted yet.
        self._by_input = (
            np.zeros(shape, np.float32)
            if self._held
            else as_strided(np.zeros(1, np.float32), shape, strides=(0, 0))
        )
        self._columns: list[tuple[Encoder, slice, Column]] = []
        problems, remarks = Problems(), []
        for (encoder, span), column in zip(features.spans(), features.locate(table), strict=True):
            with problems.collect():
                if not self._held:
                    # A block of rows might not show the decimal mark or date order that all do.
                    column = replace(column, values=encoder.read(column, reader))
                    self._columns.append((encoder, span, column))
                if remark := encoder.encode(column, reader, self._by_input[span]):
                    remarks.append(remark)
        raise_shortened(problems, table)
        notices += shortened(remarks)

    def take(self, rows: Indices) -> Encoded:
        if self._held:
            return np.ascontiguousarray(self._by_input.take(rows, axis=1).T)
        by_input = np.zeros((self.width, len(rows)), np.float32)
        for encoder, span, column in self._columns:
            encoder.encode(column.take(rows), self._reader, by_input[span])
        return np.ascontiguousarray(by_input.T)

    def blocks(self, rows: Indices) -> Iterator[Encoded]:
        step = max(_FEWEST_BLOCK_ROWS, _BLOCK_VALUES // self.width)
        return (self.take(rows[start : start + step]) for start in range(0, len(rows), step))

    def store(self, rows: Indices, content: str) -> Encoded:
        """These rows, in memory or mapped from the cache. `content` is a hash of the inputs."""
        shape = len(rows), self.width
        return cache.store(
            shape, np.float32, self.blocks(rows), lambda: (content, cache.rows_digest(rows))
        ).array
