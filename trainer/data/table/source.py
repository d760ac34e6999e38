"""`data.type=table`: from the config to the splits."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.dataset import Dataset, Split
from trainer.data.labels import ClassLabel, Label, NumberLabel, infer_label
from trainer.data.preprocessing import Preprocessing
from trainer.data.spelling import listing, quoted
from trainer.data.split import split_rows
from trainer.data.table.cells import Column, Indices, Table
from trainer.data.table.delimited import read_table
from trainer.data.table.examples import encode_examples, read_examples, read_inputs
from trainer.data.table.features import TableFeatures, fit_features
from trainer.data.table.numbers import NumberReader
from trainer.errors import Problems
from trainer.spec.data.table import ColumnKind, TableSpec

__all__ = ["prepare", "read_examples", "read_inputs"]

_PATH, _VALID, _TEST = "data.path", "data.valid", "data.test"


def prepare(spec: TableSpec, task_type: str, fitted: Preprocessing | None) -> Dataset:
    notices: list[str] = []
    problems = Problems()
    tables = _read_tables(spec, fitted.label.column if fitted else spec.label, problems, notices)
    readers = {key: NumberReader(table, spec.decimal) for key, table in tables.items()}
    if fitted:
        features, label, reason = fitted.features, fitted.label, fitted.task_reason
        if task_type not in ("auto", label.type):
            problems.add("task.type", f"The run's task is {label.type}, and cannot change.")
    elif _PATH in tables:
        with problems.collect():
            features, label, reason = _fit(spec, task_type, tables[_PATH], readers[_PATH], notices)
    problems.raise_if_any()

    examples: dict[str, Split] = {}
    for key, table in tables.items():
        before = len(problems.found)
        with problems.collect():
            examples[key] = encode_examples(table, readers[key], features, label, notices)
        if fitted and len(problems.found) > before:
            problems.add(key, f"{table.path} is not the data that the run began with.")
    problems.raise_if_any()

    train, *held_out = _split(spec, label, examples[_PATH].targets)
    for key, rows in zip((_VALID, _TEST), held_out, strict=True):
        if len(rows):
            examples[key] = examples[_PATH].take(rows)
    digests = {key: split.digest() for key, split in examples.items()}
    if fitted:
        _check_unchanged(fitted.digests, digests, tables)
    preprocessing = fitted or Preprocessing(
        features=features, label=label, task_reason=reason, digests=digests, examples=len(train)
    )
    valid, test = examples.get(_VALID), examples.get(_TEST)
    return Dataset(examples[_PATH].take(train), valid, test, preprocessing, notices)


def _read_tables(
    spec: TableSpec, label: str | None, problems: Problems, notices: list[str]
) -> dict[str, Table]:
    if spec.path is None:
        problems.add(_PATH, "No data is given. Set data.path=FILE and data.label=COLUMN.")
    tables = {}
    for key, source in {_PATH: spec.path, _VALID: spec.valid, _TEST: spec.test}.items():
        if isinstance(source, str):
            with problems.collect():
                tables[key] = read_table(Path(source), key, [label] if label else [], notices)
    return tables


def _split(
    spec: TableSpec, label: Label, targets: NDArray[Any]
) -> tuple[Indices, Indices, Indices]:
    strata = targets if isinstance(label, ClassLabel) else np.zeros(len(targets))
    valid, test = (0.0 if isinstance(part, str) else part for part in (spec.valid, spec.test))
    return split_rows(strata.astype(np.int64), valid, test, spec.split_seed)


@dataclass(frozen=True)
class _Roles:
    """What the config says of each column."""

    label: Column | None
    inputs: list[Column]
    kinds: dict[str, ColumnKind]


def _assign_roles(spec: TableSpec, table: Table, problems: Problems) -> _Roles:
    def named(name: str, key: str) -> Column | None:
        with problems.collect():
            return table.named(name, key)
        return None

    label = named(spec.label, "data.label") if spec.label else None
    if not spec.label:
        columns = listing(list(table.columns), most=30)
        problems.add("data.label", f"Name the column to predict. {table.path.name} has: {columns}")
    ignored = {column.name for name in spec.ignore if (column := named(name, "data.ignore"))}
    kinds = {
        column.name: kind
        for name, kind in spec.columns.items()
        if (column := named(name, f"data.columns.{name}"))
    }
    if label and label.name in ignored:
        problems.add("data.ignore", f"{quoted(label.name)} is the label, so it cannot be ignored.")
    for name in sorted(ignored & kinds.keys()):
        problems.add(f"data.columns.{name}", "The column is also in data.ignore. Choose one.")
    inputs = [c for c in table.columns.values() if c is not label and c.name not in ignored]
    return _Roles(label, inputs, kinds)


def _fit(
    spec: TableSpec, task_type: str, table: Table, numbers: NumberReader, notices: list[str]
) -> tuple[TableFeatures, Label, str]:
    problems = Problems()
    roles = _assign_roles(spec, table, problems)
    # Without a sound label there is no split, but the other columns' faults can still be told.
    rows = np.arange(len(table))
    if column := roles.label:
        with problems.collect():
            kind = roles.kinds.get(column.name)
            label, reason = infer_label(column, numbers, task_type, kind, notices)
            labels = label.read(column, numbers)
            labelled = np.flatnonzero(~np.isnan(labels))
            rows = labelled[_split(spec, label, labels[labelled])[0]]
            if isinstance(label, NumberLabel):
                label = label.scaled_to(labels[rows])
    with problems.collect():
        encoders = fit_features(
            table,
            roles.inputs,
            numbers,
            rows=rows,
            kinds=roles.kinds,
            normalize=spec.normalize,
            notices=notices,
        )
    problems.raise_if_any()
    used = {label.column, *(encoder.column for encoder in encoders)}
    unused = [name for name in table.columns if name not in used]
    return TableFeatures(encoders=encoders, unused=unused), label, reason


def _check_unchanged(saved: dict[str, str], now: dict[str, str], tables: dict[str, Table]) -> None:
    changed = [key for key in (_PATH, _VALID, _TEST) if saved.get(key) != now.get(key)]
    problems = Problems()
    for key in changed:
        if key in tables:
            what = f"The contents of {tables[key].path} differ from the data"
        elif _PATH in changed:
            continue  # a fraction of other rows is bound to differ
        else:
            what = "This holds out other rows than those"
        problems.add(key, f"{what} that the run began with. Go back to them, or use a new run_dir.")
    problems.raise_if_any()
