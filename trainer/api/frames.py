"""Frames of pandas, polars and Arrow, to columns and back. Neither of the first two is imported."""

import sys
from collections.abc import Mapping
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from trainer.data.formats.tables.records import RECORDS, Columns, as_array
from trainer.errors import refuse
from trainer.wording import quoted

_FEW_ROWS = 16
_PYTHON_TYPES = {pa.int64(), pa.int32(), pa.float64(), pa.bool_(), pa.string(), pa.large_string()}


class Frame(Protocol):
    """A table that Arrow can read, such as a frame of pandas or of polars."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


AnyFrame = TypeVar("AnyFrame", bound=Frame)


def is_of(value: object, library: str, name: str) -> bool:
    """Whether a value is of a library's class. One that is not imported has no instances."""
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], name, ()))


def is_series(value: object) -> bool:
    is_arrow = isinstance(value, pa.Array | pa.ChunkedArray)
    return is_arrow or is_of(value, "pandas", "Series") or is_of(value, "polars", "Series")


def is_frame(value: object) -> bool:
    if hasattr(value, "__arrow_c_stream__"):
        return not is_series(value)
    return is_of(value, "polars", "LazyFrame") or is_of(value, "datasets", "Dataset")


def columns_of_frame(frame: Any) -> dict[str, Any]:
    """The frame's columns. A named index of pandas is among them, as in a file that it writes."""
    if is_of(frame, "pandas", "DataFrame"):
        names, values = list(map(str, frame.columns.tolist())), _pandas_values(frame)
        for level in _own_levels(frame):
            names.append(str(level))
            values.append(values_of(frame.index.get_level_values(level)))
    else:
        frame = frame.collect() if is_of(frame, "polars", "LazyFrame") else frame
        frame = frame.with_format("arrow")[:] if is_of(frame, "datasets", "Dataset") else frame
        table = frame.to_arrow() if is_of(frame, "polars", "DataFrame") else pa.table(frame)
        names, values = table.column_names, table.columns
        if len(table) <= _FEW_ROWS:
            pairs = zip(values, table.schema.types, strict=True)
            values = [each.to_pylist() if kind in _PYTHON_TYPES else each for each, kind in pairs]
    if len(columns := dict(zip(names, values, strict=True))) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise refuse(RECORDS, f"Several columns are named {quoted(twice)}. Give each its own name.")
    return columns


def values_of(series: Any) -> Any:
    """One column of any library, as an Arrow array or a list."""
    if isinstance(series, pa.Array | pa.ChunkedArray):
        return series
    if is_of(series, "polars", "Series"):
        return series.to_arrow()
    if not hasattr(series, "isna"):
        return list(series)
    if str(series.dtype) != "object":
        try:
            array = pa.array(series, from_pandas=True)
        except (pa.ArrowException, TypeError, ValueError):  # mixed categories, or sparse
            return series.tolist()
        if not isinstance(getattr(array.type, "value_type", array.type), pa.ExtensionType):
            return array
        # Periods and intervals, which Arrow stores as numbers.
        pairs = zip(series.tolist(), series.isna().tolist(), strict=True)
        return [None if missing else str(value) for value, missing in pairs]
    return series.tolist()


def like(frame: Any, columns: Columns, given: Columns, same_rows: bool = True) -> Any:
    """Make a frame of the library of `frame`. `given` are the columns that were read from it."""
    names = {id(values): name for name, values in given.items()}
    if is_of(frame, "pandas", "DataFrame") or is_of(frame, "pandas", "Series"):
        places = {name: at for at, name in enumerate(given)}
        own = {}
        for name, values in columns.items():
            if id(values) not in names:
                own[name] = values
            elif frame.ndim == 1:
                own[name] = frame.array
            elif (at := places[names[id(values)]]) < frame.shape[1]:  # and not of the index
                own[name] = frame.iloc[:, at].array
        return sys.modules["pandas"].DataFrame(own, index=frame.index if same_rows else None)
    columns = {n: v if id(v) in names else _without_arrays(v) for n, v in columns.items()}
    if is_of(frame, "polars", "DataFrame"):
        own = {n: frame[names[id(v)]] if id(v) in names else v for n, v in columns.items()}
        return sys.modules["polars"].DataFrame(own)
    table = pa.table({name: _arrow(values, name) for name, values in columns.items()})
    if type(frame).__module__.startswith("polars"):
        made = sys.modules["polars"].from_arrow(table)
        return made.lazy() if is_of(frame, "polars", "LazyFrame") else made
    return table.to_batches()[0] if isinstance(frame, pa.RecordBatch) and len(table) else table


def _without_arrays(values: Any) -> Any:
    """Only pandas holds an array of any shape, such as a mask, in a cell. Others take lists."""
    is_ragged = isinstance(values, list) and values and isinstance(values[0], np.ndarray)
    return pa.array([each.tolist() for each in values]) if is_ragged else values


def _arrow(values: Any, name: str) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    return pa.array(values) if isinstance(values, np.ndarray) else as_array(values, name)


def _pandas_values(frame: Any) -> list[Any]:
    if len(frame) > _FEW_ROWS:
        return [values_of(series) for _, series in frame.items()]
    # Taking each column out would cost more than the model does.
    pairs = enumerate(zip(frame.to_numpy(object).T.tolist(), frame.dtypes.tolist(), strict=True))
    return [
        values if _keeps_its_type(dtype) else values_of(frame.iloc[:, at])
        for at, (values, dtype) in pairs
    ]


def _keeps_its_type(dtype: Any) -> bool:
    """Whether a column of pandas means the same as Python's values."""
    if isinstance(dtype, np.dtype):
        return dtype.kind in "Obiu" or dtype == np.float64
    if dtype.name == "category":
        return _keeps_its_type(dtype.categories.dtype)
    return dtype.name in ("str", "string", "Int64", "Float64", "boolean")


def _own_levels(frame: Any) -> list[Any]:
    return [name for name in frame.index.names if name is not None and name not in frame.columns]


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_of(value, "torch", "Tensor")


def are_arrays(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(map(is_array, value.values()))


def are_columns(value: Mapping[Any, Any]) -> bool:
    """Whether each value is a sequence, and all have one length."""
    columns = value.values()
    kinds = (isinstance(c, list | tuple) or is_series(c) or getattr(c, "ndim", 0) for c in columns)
    return all(kinds) and len(set(map(len, columns))) == 1
