"""A table's input columns: which are used, as what, and their matrix."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from trainer.data.saved import Saved
from trainer.data.spelling import counted, listing, quoted
from trainer.data.table.categories import count_values, declaring, merge_spellings
from trainer.data.table.cells import Column, Indices, Table
from trainer.data.table.encoders import (
    MAX_CATEGORIES,
    CategoryEncoder,
    Encoder,
    Inputs,
    NumberEncoder,
)
from trainer.data.table.numbers import NumberReader
from trainer.data.table.words import WordsEncoder
from trainer.errors import Problems, did_you_mean, refuse
from trainer.signature import Block, TableInputs
from trainer.spec.data.table import ColumnKind

MAX_VALUES = 2**30
_FEW_VALUES = 20
_MOST_MENTIONED = 5
_IDENTIFIER_NAME = re.compile(r"(?i:(.*[ _.-])?id|index|row|unnamed: 0|column_1)|.*[a-z]I[dD]")


class TableFeatures(Saved):
    type: Literal["table"] = "table"
    encoders: list[Encoder] = Field(min_length=1)
    """In the training file's order, which is the order of the inputs."""
    unused: list[str]
    """The training file's other columns, the label aside."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(encoder.width for encoder in self.encoders),)

    @property
    def names(self) -> list[str]:
        return [encoder.column for encoder in self.encoders]

    @property
    def inputs(self) -> TableInputs:
        return TableInputs(tuple(block for encoder in self.encoders for block in _blocks(encoder)))

    def describe(self) -> list[str]:
        """Lines for the plan: the columns by kind."""
        numeric, categorical = [], []
        for encoder in self.encoders:
            if isinstance(encoder, CategoryEncoder):
                categorical.append(f"{encoder.column} ({len(encoder.categories)})")
            else:
                numeric.append(encoder.column)
        groups = {"numeric": numeric, "categorical": categorical, "unused": self.unused}
        return [
            f"{counted(len(names), f'{kind} column')}: {listing(names, most=20)}"
            for kind, names in groups.items()
            if names
        ]

    def locate(self, table: Table) -> list[Column]:
        """Each encoder's column in this table, which may order and spell them otherwise."""
        known = {*self.names, *self.unused}
        found, absent = [], []
        for name in self.names:
            column = table.find(name)
            if column is None or (column.name != name and column.name in known):
                absent.append(name)
            else:
                found.append(column)
        if absent:
            spare = set(table.columns) - known - {column.name for column in found}
            raise refuse(
                str(table.path),
                f"The model needs columns that the file lacks: {listing(absent)}."
                f"{did_you_mean(absent[0], sorted(spare))}"
                f"\nIts columns: {listing(list(table.columns), most=30)}",
            )
        return found

    def encode(self, table: Table, numbers: NumberReader, notices: list[str]) -> Inputs:
        """A row of inputs for each row of the table."""
        (width,) = self.shape
        if width * len(table) > MAX_VALUES:
            raise refuse(
                str(table.path),
                f"{len(table):,} rows of {width:,} inputs are more than the limit of "
                f"{MAX_VALUES:,} values. Use fewer rows, or list columns in data.ignore.",
            )
        by_input = np.zeros((width, len(table)), dtype=np.float32)
        problems, remarks, start = Problems(), [], 0
        for encoder, column in zip(self.encoders, self.locate(table), strict=True):
            with problems.collect():
                if remark := encoder.encode(column, numbers, by_input[start:][: encoder.width]):
                    remarks.append(remark)
            start += encoder.width
        _raise_the_first(problems, table)
        notices += _the_first(remarks)
        return np.ascontiguousarray(by_input.T)


def _blocks(encoder: Encoder) -> list[Block]:
    if isinstance(encoder, CategoryEncoder):
        return [Block("category", encoder.width)]
    if isinstance(encoder, WordsEncoder):
        return [Block("words", encoder.width)]
    return [Block("number", 1), *[Block("flag", 1)] * (encoder.width - 1)]


def fit_features(
    table: Table,
    columns: Sequence[Column],
    numbers: NumberReader,
    *,
    rows: Indices,
    kinds: Mapping[str, ColumnKind],
    normalize: bool,
    notices: list[str],
) -> list[Encoder]:
    """Encoders for those of `columns` that can teach something, fitted on `rows` alone."""
    problems, encoders = Problems(), []
    remarks: list[str] = []
    for column in columns:
        kind = kinds.get(column.name)
        with problems.collect():
            fitted: Encoder | str
            if kind == "number" or (kind is None and numbers.is_numeric(column)):
                fitted = _fit_number(column, numbers, rows, kind is not None, normalize)
            else:
                fitted = _fit_category(column, rows, kind is not None, remarks)
            if isinstance(fitted, str):
                remarks.append(f"Column {quoted(column.name)} is left out: {fitted}.")
            else:
                encoders.append(fitted)
    _raise_the_first(problems, table)
    if not encoders:
        reason = f"{table.path.name} has no column to learn from, besides the label."
        raise refuse("data.path", "\n".join([reason, *_the_first(remarks)]))
    notices += _the_first(remarks)
    return encoders


def _fit_number(
    column: Column, numbers: NumberReader, rows: Indices, declared: bool, normalize: bool
) -> NumberEncoder | str:
    """The encoder, or the reason to leave the column out."""
    values = numbers.read(column, f", or {declaring(column, 'category')}")[rows]
    if np.isnan(values).all():
        return "it is empty in the training rows"
    if (
        not declared
        and _IDENTIFIER_NAME.fullmatch(column.name)
        and (values == values.round()).all()
        and len(np.unique(values)) == len(values)
    ):
        return f"it looks like an identifier. To use it, {declaring(column, 'number')}"
    return NumberEncoder.fit(column.name, values, normalize)


def _fit_category(
    column: Column, rows: Indices, declared: bool, notices: list[str]
) -> CategoryEncoder | WordsEncoder | str:
    counts = count_values(column, rows, verbatim=declared)
    if not counts:
        return "it is empty in the training rows"
    if not declared:
        mostly_unique = len(counts) > max(_FEW_VALUES, counts.total() / 2)
        words = sum(len(text.split()) for text in counts) / len(counts)
        if words >= 2.5 and (mostly_unique or len(counts) > MAX_CATEGORIES):
            return WordsEncoder.fit(column, rows)
        if mostly_unique or len(counts) == len(rows) > _FEW_VALUES / 2:
            return (
                f"with {len(counts):,} different values in {counts.total():,} training rows, it "
                f"looks like an identifier or free text. To use it, {declaring(column, 'category')}"
            )
        counts = merge_spellings(column, counts, notices)
    if len(counts) > MAX_CATEGORIES:
        notices.append(
            f"Column {quoted(column.name)} has {len(counts):,} categories; all but the "
            f"{MAX_CATEGORIES} commonest count as one."
        )
    return CategoryEncoder.fit(column.name, counts, len(rows))


def _the_first(remarks: list[str]) -> list[str]:
    """A wide table could otherwise fill the screen."""
    if len(remarks) <= 2 * _MOST_MENTIONED:
        return remarks
    return [*remarks[:_MOST_MENTIONED], f"{len(remarks) - _MOST_MENTIONED:,} more such notices."]


def _raise_the_first(problems: Problems, table: Table) -> None:
    if (more := len(problems.found) - 4 * _MOST_MENTIONED) > 1:
        del problems.found[-more:]
        problems.add(str(table.path), f"{more:,} more columns have cells that cannot be read.")
    problems.raise_if_any()
