"""Divides a table's labelled rows in the way that the config asks for."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from trainer.data.spelling import value_key
from trainer.data.split import Folds, Parts, split_copies, split_groups, split_rows, split_times
from trainer.data.table.cells import Column, Floats, Indices, Mask, Table
from trainer.data.table.dates import CellReader
from trainer.data.table.durations import is_duration
from trainer.data.table.units import fit_notation, read_numbers
from trainer.data.table.zones import on_training_clock, stated_zones
from trainer.schema.data.table import TableSpec


def splits_at_random(spec: TableSpec) -> bool:
    shares = [part for part in (spec.valid, spec.test) if not isinstance(part, str)]
    return any(shares) and not (spec.group or spec.time)


def hold_out(
    spec: TableSpec,
    table: Table,
    reader: CellReader,
    rows: Indices,
    targets: NDArray[Any],
    copies: Indices | None,
) -> Parts:
    """The training, validation and test examples, as positions in `rows`.

    Those that share a number in `copies` stay together in a random split.
    """
    valid, test = (0.0 if isinstance(part, str) else part for part in (spec.valid, spec.test))
    validation = Folds(spec.folds, spec.fold) if spec.folds else valid
    if spec.time:
        column = table.find(spec.time) or table.named(spec.time, "data.time")
        return split_times(_times(column, reader, rows), validation, test)
    strata = targets if targets.dtype == np.int64 else np.zeros(len(rows), np.int64)
    if spec.group:
        column = table.find(spec.group) or table.named(spec.group, "data.group")
        return split_groups(_groups(column, rows), strata, validation, test, spec.split_seed)
    if copies is not None:
        return split_copies(copies, strata, validation, test, spec.split_seed)
    return split_rows(strata, validation, test, spec.split_seed)


def read_times(column: Column, reader: CellReader) -> Floats:
    """The numbers by which `data.time` orders the rows."""
    if reader.is_numeric(column) or is_duration(column):
        return read_numbers(column, reader, fit_notation(column, reader))
    seconds, _ = reader.read_dates(column)
    if reader.zone is None:
        return seconds
    return on_training_clock(column, seconds, stated_zones(column), reader.zone)


def _times(column: Column, reader: CellReader, rows: Indices) -> Floats:
    times = read_times(column, reader)
    _refuse_missing(column, np.isnan(times), rows, "data.time")
    return times[rows]


def _groups(column: Column, rows: Indices) -> Indices:
    """Numbered from 0 by their first rows, so that their spelling makes no difference."""
    _refuse_missing(column, ~column.matches("(?s).+"), rows, "data.group")
    texts, indices = column.take(rows).distinct()
    numbers: dict[str, int] = {}
    groups = [numbers.setdefault(value_key(text), len(numbers)) for text in texts.to_pylist()]
    return np.array(groups, dtype=np.int64)[indices]


def _refuse_missing(column: Column, missing: Mask, rows: Indices, key: str) -> None:
    labelled = np.zeros_like(missing)
    labelled[rows] = True
    if (missing := missing & labelled).any():
        raise column.refuse(missing, f"is missing, and {key} needs a value in every row.")
