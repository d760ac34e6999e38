"""Applies fitted preprocessing to a file."""

from pathlib import Path

import numpy as np

from trainer.data.dataset import Split
from trainer.data.labels import Label
from trainer.data.preprocessing import Preprocessing
from trainer.data.spelling import counted, listing, quoted
from trainer.data.table.cells import Column, Table
from trainer.data.table.delimited import read_table
from trainer.data.table.encoders import Inputs
from trainer.data.table.features import TableFeatures
from trainer.data.table.numbers import NumberReader
from trainer.errors import Problems, did_you_mean, refuse
from trainer.spec.data import DataSpec


def read_examples(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> Split:
    """The labelled rows of the file that config `key` names."""
    table = read_table(path, key, [fitted.label.column], notices)
    numbers = NumberReader(table, getattr(spec, "decimal", "auto"))
    return encode_examples(table, numbers, fitted.features, fitted.label, notices)


def read_inputs(
    spec: DataSpec, path: Path, key: str, fitted: Preprocessing, notices: list[str]
) -> tuple[Inputs, dict[str, list[str]]]:
    """Every row's inputs, and the text of the columns that are neither input nor label."""
    table = read_table(path, key, fitted.features.names, notices)
    inputs = fitted.features.encode(
        table, NumberReader(table, getattr(spec, "decimal", "auto")), notices
    )
    used = {column.name for column in fitted.features.locate(table)}
    if label := _find_label(table, fitted.features, fitted.label):
        used.add(label.name)
    others = (column for column in table.columns.values() if column.name not in used)
    return inputs, {column.name: column.cells.to_pylist() for column in others}


def encode_examples(
    table: Table, numbers: NumberReader, features: TableFeatures, label: Label, notices: list[str]
) -> Split:
    problems = Problems()
    with problems.collect():
        column = _find_label(table, features, label)
        if column is None:
            raise refuse(
                str(table.path),
                f"The label, column {quoted(label.column)}, is missing."
                f"{did_you_mean(label.column, set(table.columns) - set(features.names))}",
            )
        labels = label.read(column, numbers)
        labelled = ~np.isnan(labels)
        if not labelled.any():
            raise refuse(str(table.path), f"No row has a label in column {quoted(column.name)}.")
        if not labelled.all():
            notices.append(_unlabelled_notice(column, np.flatnonzero(~labelled).tolist()))
    with problems.collect():
        inputs = features.encode(table, numbers, notices)
    problems.raise_if_any()
    if labelled.all():
        return Split(inputs, label.targets(labels), table.lines)
    return Split(inputs[labelled], label.targets(labels[labelled]), table.lines[labelled])


def _find_label(table: Table, features: TableFeatures, label: Label) -> Column | None:
    column = table.find(label.column)
    # An input `x` must not pass for an absent label `X`.
    return None if column is None or column.name in features.names + features.unused else column


def _unlabelled_notice(column: Column, rows: list[int]) -> str:
    spellings = sorted(text or "empty" for text in column.cells.take(rows).unique().to_pylist())
    return (
        f"{column.path.name}: skipped {counted(len(rows), 'row')} without a label "
        f"({listing(spellings)}), the first on line {column.lines[rows[0]]}."
    )
