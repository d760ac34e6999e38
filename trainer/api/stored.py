"""Writes data that came from memory as the files that the command reads."""

import hashlib
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from trainer.api.frames import (
    are_arrays,
    are_columns,
    columns_of_frame,
    is_array,
    is_frame,
    is_of,
    is_series,
    values_of,
)
from trainer.checkpoint.format.encryption import encrypt, optional_key
from trainer.data.formats.arrays.files import as_ndarray
from trainer.data.formats.pictures.decode import SUFFIXES
from trainer.data.formats.tables.records import as_array, as_table, columns_of
from trainer.data.spelling import name_key
from trainer.errors import refuse
from trainer.rundir.files import replacing
from trainer.schema.run import RunSpec
from trainer.schema.shape import ROOT
from trainer.wording import quoted

Data: TypeAlias = pa.Table | dict[str, NDArray[Any]]
"""A table, or arrays by name."""

_SPLIT_NAMES = ("path", "valid", "test")


def is_in_memory(value: object) -> bool:
    is_listed = isinstance(value, list | tuple) or is_series(value)
    return is_listed or is_frame(value) or is_array(value) or are_arrays(value) or _is_table(value)


def _is_table(value: object) -> bool:
    """Whether it is columns by name, and neither arrays nor keys of `data` that take lists."""
    if not isinstance(value, Mapping) or are_arrays(value) or not are_columns(value):
        return False
    keys = ROOT.child("data")
    return not all(str(name) in _SPLIT_NAMES or keys.child(str(name)).item for name in value)


def is_pair(value: object) -> bool:
    """Whether it is `(inputs, labels)`."""
    return isinstance(value, tuple) and len(value) == 2 and is_in_memory(value[0])


def as_data(value: Any, key: str) -> Data:
    """Convert a frame, records, texts, an array, `(inputs, labels)`, or columns by name."""
    if is_pair(value):
        _check_order(value[0], value[1], key)
        return _with_labels(as_data(value[0], key), value[1], key)
    if _is_table(value):
        return as_table({str(name): values_of(each) for name, each in value.items()})
    if is_frame(value):
        return as_table(columns_of_frame(value))
    if is_array(value) or isinstance(value, Mapping):
        arrays = value if isinstance(value, Mapping) else {"x": value}
        if odd := [name for name in arrays if not str(name).isidentifier()]:
            raise refuse(key, f"An array's name is a plain word, and not {quoted(str(odd[0]))}.")
        return {name: as_ndarray(each, f"{key}, array {name}") for name, each in arrays.items()}
    are_texts = is_series(value) or (bool(value) and isinstance(value[0], str))
    return as_table({"text": values_of(value)} if are_texts else columns_of(value))


def _check_order(inputs: Any, labels: Any, key: str) -> None:
    """Refuse labels whose index of pandas pairs them with other rows than their places do."""
    both = (inputs, labels)
    if all(is_of(each, "pandas", "DataFrame") or is_of(each, "pandas", "Series") for each in both):
        ours, theirs = inputs.index, labels.index
        if not ours.equals(theirs) and set(ours) == set(theirs):
            reason = "The labels have the rows' index in another order."
            way_out = "Give labels.loc[rows.index], or to pair them by place, labels.to_numpy()."
            raise refuse(key, f"{reason} {way_out}")


def _with_labels(data: Data, labels: Any, key: str) -> Data:
    """Add labels that were given apart: as the array `y`, or as the column `label`."""
    name = "y" if isinstance(data, dict) else "label"
    if name in (data if isinstance(data, dict) else data.column_names):
        raise refuse(key, f"Labels are given apart, and the data has {quoted(name)} too.")
    if isinstance(data, dict):
        return data | {name: as_ndarray(labels, key)}
    if is_frame(labels):
        labels, *others = columns_of_frame(labels).values()
        if others:
            raise refuse(
                key, "For several labels, join them to the rows and name them: label=[...]."
            )
    elif isinstance(labels, str) or not isinstance(labels, Iterable):
        raise refuse(key, f"Expected a label for each row, and not a {type(labels).__name__}.")
    if len(column := as_array(values_of(labels), name)) != len(data):
        raise refuse(key, f"There are {len(column):,} labels for {len(data):,} rows.")
    return data.append_column(name, column)


def outline(data: Data) -> Data:
    """The names and types, with no value."""
    return (
        {n: a[:0] if a.ndim else a for n, a in data.items()} if isinstance(data, dict) else data[:0]
    )


def write_data(data: Data, key: str, folder: Path, spec: RunSpec | None = None) -> Path:
    """Write the data of config `key` below `folder`, and return the path for that key.

    The same data gets the same path. With the run's key it is encrypted.
    """
    name = "data" if key == "data.path" else key.removeprefix("data.")
    files = dict[str, io.BytesIO]()
    if isinstance(data, dict):
        for array, values in data.items():
            np.save(
                files.setdefault(f"{name}/{array}.npy", io.BytesIO()), values, allow_pickle=False
            )
    else:
        table = _with_absolute_pictures(data, spec) if spec else data
        try:
            parquet.write_table(table, files.setdefault(f"{name}.parquet", io.BytesIO()))
        except pa.ArrowException as error:
            raise refuse(key, f"It cannot be read as a table: {error}") from None
    secret = optional_key(spec.checkpoint.key_file if spec else None)
    parts: list[Any] = [
        part for n, each in files.items() for part in (n.encode(), each.getbuffer())
    ]
    digest = secret.fingerprint(parts) if secret else _digest(parts)
    home = folder / digest.hex()[:12]
    try:
        for relative, content in files.items():
            (path := home / relative).parent.mkdir(parents=True, exist_ok=True)
            chunks = [content.getbuffer()]
            with replacing(path) as file:
                file.writelines(encrypt(chunks, secret) if secret else chunks)
    except OSError as error:
        raise refuse(key, f"It cannot be kept in {folder}: {error.strerror}.") from None
    return home / (name if isinstance(data, dict) else f"{name}.parquet")


def _digest(parts: list[Any]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.digest()


def _with_absolute_pictures(table: pa.Table, spec: RunSpec) -> pa.Table:
    """Make the paths of pictures absolute: in a file they would start at its folder."""
    kinds = getattr(spec.data, "columns", {})
    declared = {name_key(name) for name, kind in kinds.items() if kind == "image"}
    for at, name in enumerate(table.column_names):
        if spec.data.type == "images" or name_key(name) in declared:
            values = table[at].to_pylist()
            paths = [str(Path(v.strip()).absolute()) if _is_picture(v) else v for v in values]
            if paths != values:
                table = table.set_column(at, name, pa.array(paths))
    return table


def _is_picture(value: object) -> bool:
    is_relative = isinstance(value, str) and not value.startswith("~")
    return is_relative and Path(str(value).strip()).suffix.lower() in SUFFIXES
