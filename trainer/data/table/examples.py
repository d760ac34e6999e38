"""Applies fitted preprocessing to a file."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.dataset import Split
from trainer.data.labels import ClassLabel, NumberLabel
from trainer.data.preprocessing import Preprocessing
from trainer.data.table.cells import Column, Indices, Table
from trainer.data.table.dates import CellReader
from trainer.data.table.encoders import Inputs
from trainer.data.table.features import TableFeatures
from trainer.data.table.matrix import Matrix
from trainer.data.table.multilabel import MultiLabel
from trainer.data.table.reading import read_table
from trainer.errors import Problems, did_you_mean, refuse
from trainer.spec.data import DataSpec, TableSpec
from trainer.wording import counted, listing, quoted

TableLabel = ClassLabel | NumberLabel | MultiLabel


@dataclass(frozen=True)
class Examples:
    """The labelled rows of one table."""

    matrix: Matrix
    rows: Indices
    targets: NDArray[Any]
    lines: Indices

    @cached_property
    def digest(self) -> str:
        """Equal to that of `self.take()`, for which the inputs would have to be held or stored."""
        content = hashlib.sha256(repr((len(self.rows), self.matrix.width)).encode())
        for block in self.matrix.blocks(self.rows):
            content.update(block.data)
        content.update(self.targets.data)
        return content.hexdigest()

    def take(self, chosen: Indices | slice = slice(None)) -> Split:
        rows = self.rows[chosen]
        return Split(self.matrix.store(rows, self.digest), self.targets[chosen], self.lines[rows])


def fitted_parts(fitted: Preprocessing) -> tuple[TableFeatures, TableLabel]:
    assert isinstance(fitted.features, TableFeatures) and isinstance(fitted.label, TableLabel)
    return fitted.features, fitted.label


def open_table(
    spec: DataSpec, path: Path, key: str, expected: Sequence[str], notices: list[str]
) -> tuple[Table, CellReader]:
    options = spec if isinstance(spec, TableSpec) else TableSpec()
    table = read_table(path, key, expected, notices, spec)
    return table, CellReader(table, options.decimal, options.date_order)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    """The labelled rows of the file that config `key` names."""
    features, label = fitted_parts(fitted)
    table, reader = open_table(spec, path, key, label_names(label), notices)
    return encode_examples(table, reader, features, label, notices).take()


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[Inputs, dict[str, list[str]]]:
    """Every row's inputs, and the text of the columns that are neither input nor label."""
    features, label = fitted_parts(fitted)
    table, reader = open_table(spec, path, key, features.names, notices)
    matrix = Matrix(features, table, reader.following(features.decimal), notices)
    rows = np.arange(len(table))
    inputs = Examples(matrix, rows, np.zeros(len(rows), np.uint8), table.lines).take().inputs
    labels = (_find_label(table, features, name) for name in label_names(label))
    used = {column.name for column in (*features.locate(table), *labels) if column}
    others = (column for column in table.columns.values() if column.name not in used)
    return inputs, {column.name: column.cells.to_pylist() for column in others}


def encode_examples(
    table: Table, reader: CellReader, features: TableFeatures, label: TableLabel, notices: list[str]
) -> Examples:
    reader = reader.following(features.decimal)
    problems = Problems()
    with problems.collect():
        columns = _locate_label(table, features, label)
        rows, targets = read_targets(label, columns, reader)
        if len(rows) < len(table):
            notices.append(_unlabelled_notice(columns[0], np.delete(np.arange(len(table)), rows)))
    with problems.collect():
        matrix = Matrix(features, table, reader, notices)
    problems.raise_if_any()
    return Examples(matrix, rows, targets, table.lines)


def label_names(label: TableLabel) -> list[str]:
    return label.columns if isinstance(label, MultiLabel) else [label.column]


def read_targets(
    label: TableLabel, columns: Sequence[Column], reader: CellReader
) -> tuple[Indices, NDArray[Any]]:
    """The rows that have a label, and their targets."""
    targets: NDArray[Any]
    if isinstance(label, MultiLabel):
        flags, labelled = label.read_all(columns)
        targets = flags[labelled]
    else:
        values = label.read(columns[0], reader)
        labelled = ~np.isnan(values)
        targets = label.targets(values[labelled])
    if not labelled.any():
        reason = f"No row has a label in column {quoted(columns[0].name)}."
        raise refuse(str(columns[0].path), reason)
    return np.flatnonzero(labelled), targets


def _locate_label(table: Table, features: TableFeatures, label: TableLabel) -> list[Column]:
    problems, columns = Problems(), []
    for name in label_names(label):
        if column := _find_label(table, features, name):
            columns.append(column)
        else:
            hint = did_you_mean(name, set(table.columns) - set(features.names))
            problems.add(str(table.path), f"The label, column {quoted(name)}, is missing.{hint}")
    problems.raise_if_any()
    return columns


def _find_label(table: Table, features: TableFeatures, name: str) -> Column | None:
    column = table.find(name)
    # An input `x` must not pass for an absent label `X`.
    return None if column is None or column.name in features.names + features.unused else column


def _unlabelled_notice(column: Column, rows: Indices) -> str:
    spellings = sorted(text or "empty" for text in column.cells.take(rows).unique().to_pylist())
    return (
        f"{column.path.name}: skipped {counted(len(rows), 'row')} without a label "
        f"({listing(spellings)}), the first on {column.where(int(rows[0]))}."
    )
