"""From Python's values to Arrow columns, in which each means what its spelling in a file does."""

import json
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from trainer.data.cells import MISSING
from trainer.data.formats.tables.parquet import as_text
from trainer.errors import refuse
from trainer.wording import HOLDS_LONE_SURROGATE, quoted

RECORDS = "<records>"
"""What messages call rows that are in memory."""


Records = Sequence[Mapping[str, Any]]
"""Rows of a table, each with its values by column."""
Columns = Mapping[str, Any]
"""The columns of a table by name, each an Arrow array or a sequence of Python's values."""

_MISSING_TYPES = ("NoneType", "NAType", "NaTType")  # the last two are pandas'


def columns_of(records: Records) -> dict[str, list[Any]]:
    """Turn rows into columns. A key that a record lacks is a missing value."""
    for row, record in enumerate(records, start=1):
        if not isinstance(record, Mapping):
            reason = f"Expected values by column, and not a {type(record).__name__}."
            raise refuse(f"{RECORDS}, row {row}", reason)
    names = dict.fromkeys(name for record in records for name in record)
    return {str(name): [record.get(name) for record in records] for name in names}


def as_table(columns: Columns) -> pa.Table:
    arrays = {name: as_array(values, name) for name, values in columns.items()}
    if len(lengths := sorted({len(array) for array in arrays.values()})) > 1:
        raise refuse(RECORDS, f"One column has {lengths[0]:,} values, and one {lengths[-1]:,}.")
    try:
        return pa.table(arrays)
    except UnicodeError:
        raise refuse(RECORDS, f"A column's name {HOLDS_LONE_SURROGATE}") from None


def as_array(values: Any, name: str) -> pa.Array:
    """Make a column with null for NaN. Values of several types become text, each as it would alone.

    Left to itself, Arrow would convert them to the type of the first: a time to a date, for one.
    """
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return _plain(values)
    values = [None if _is_missing(value) else value for value in values]
    if any(isinstance(value, float) and not value.is_integer() for value in values):
        # So that they stay numbers, whose point no decimal mark of a file can put in doubt.
        values = [None if isinstance(v, str) and v.strip() in MISSING else v for v in values]
    kinds = {_kind(value) for value in values if value is not None}
    if len(kinds) <= 1 or kinds == {int, float}:
        try:
            return _plain(pa.array(values))
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            pass
    return pa.array([_spelled(v, row, name) for row, v in enumerate(values)], pa.string())


def _plain(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    if types.is_dictionary(kind := values.type):
        is_view = types.is_string_view(kind.value_type)  # which Arrow cannot take values from
        kind = pa.large_string() if is_view else kind.value_type
        values = values.cast(pa.dictionary(values.type.index_type, kind)).cast(kind)
    if types.is_string_view(kind):
        values = values.cast(pa.large_string())
    if types.is_floating(kind):
        values = values.cast(pa.float32()) if types.is_float16(kind) else values
        values = pc.if_else(pc.is_nan(values), None, values)
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def _is_missing(value: Any) -> bool:
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return type(value).__name__ in _MISSING_TYPES


def _kind(value: Any) -> object:
    return (datetime, value.tzinfo is None) if isinstance(value, datetime) else type(value)


def _spelled(value: Any, row: int, name: str) -> str | None:
    try:
        if isinstance(value, os.PathLike) or type(value) is int:
            return str(value)
        if getattr(value, "ndim", 0) or isinstance(value, list | tuple | dict):
            return json.dumps(value, ensure_ascii=False, default=_listed).encode().decode()
        text: str | None = as_text(pa.array([value]), verbatim=True)[0].as_py()
    except UnicodeError:
        reason = f"It {HOLDS_LONE_SURROGATE}"
    except (pa.ArrowException, OverflowError, TypeError, ValueError, RecursionError):
        reason = f"This {type(value).__name__} is no valid number, text, date or list."
    else:
        return text
    raise refuse(f"{RECORDS}, row {row + 1}, column {quoted(name)}", reason)


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
