"""Applies fitted preprocessing to a file."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from trainer.data.dataset import Split
from trainer.data.drift import refuse_drift
from trainer.data.labels import ClassLabel, NumberLabel
from trainer.data.preprocessing import Preprocessing
from trainer.data.table.cells import Column, Indices, Table
from trainer.data.table.dates import CellReader
from trainer.data.table.encoders import CategoryEncoder, Inputs, NumberEncoder
from trainer.data.table.features import TableFeatures
from trainer.data.table.matrix import Matrix
from trainer.data.table.multilabel import MultiLabel
from trainer.data.table.reading import read_table
from trainer.data.table.remarks import raise_the_first, the_first
from trainer.data.table.vectors import VectorEncoder
from trainer.errors import Problems, did_you_mean, refuse
from trainer.schema.data import DataSpec, TableSpec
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
    if options.missing:
        table = _emptied(table, options.missing)
    return table, CellReader(table, options.decimal, options.date_order, options.time_zone)


def _emptied(table: Table, missing: list[str]) -> Table:
    """With the cells that `data.missing` lists made empty. `-9999` covers `-9999.0`."""
    texts = pa.array([*missing, *(f"{text}.{'0' * n}" for text in missing for n in range(1, 7))])
    columns = {
        name: replace(column, cells=pc.if_else(pc.is_in(column.cells, texts), "", column.cells))
        for name, column in table.columns.items()
    }
    return replace(table, columns=columns)


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    """The labelled rows of the file that config `key` names."""
    features, label = fitted_parts(fitted)
    table, reader = open_table(spec, path, key, label_names(label), notices)
    examples = encode_examples(table, reader, features, label, notices)
    check_drift(spec, table, reader, features, label, notices)
    return examples.take()


def open_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[Matrix, Indices, dict[str, list[str]]]:
    """The inputs, the rows' numbers, and the text of columns that are neither input nor label."""
    features, label = fitted_parts(fitted)
    table, reader = open_table(spec, path, key, features.names, notices)
    matrix = Matrix(features, table, reader.following(features.decimal), notices)
    check_drift(spec, table, reader, features, None, notices)
    labels = (_find_label(table, features, name) for name in label_names(label))
    used = {column.name for column in (*features.locate(table), *labels) if column}
    others = (column for column in table.columns.values() if column.name not in used)
    carried = {column.name: column.cells.to_pylist() for column in others}
    return matrix, np.arange(len(table)), carried


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[Inputs, dict[str, list[str]]]:
    matrix, rows, carried = open_inputs(spec, path, key, fitted, notices)
    return Examples(matrix, rows, np.zeros(len(rows), np.uint8), rows).take().inputs, carried


def check_drift(
    spec: DataSpec,
    table: Table,
    reader: CellReader,
    features: TableFeatures,
    label: TableLabel | None,
    notices: list[str],
) -> None:
    """Refuses a later table's columns that are unlike the training rows', unless it is allowed."""
    reader = reader.following(features.decimal)
    series = isinstance(spec, TableSpec) and spec.time is not None
    pairs: list[tuple[object, Column]]
    pairs = list(zip(features.encoders, features.locate(table), strict=True))
    if isinstance(label, NumberLabel):
        pairs.append((label, _locate_label(table, features, label)[0]))
    problems = Problems()
    remarks: list[str] = []
    for fitted, column in pairs:
        if isinstance(fitted, NumberEncoder | CategoryEncoder | VectorEncoder | NumberLabel):
            with problems.collect():
                subject = f"{table.path}, column {quoted(column.name)}"
                mismatch = fitted.mismatch(column, reader, series)
                refuse_drift(subject, mismatch, spec.allow_drift, remarks)
    raise_the_first(problems, table)
    notices += the_first(remarks)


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
