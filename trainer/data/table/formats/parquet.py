"""Reads Parquet."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet, types

from trainer.data.table.cells import Table, check_size
from trainer.data.table.decode import check_bytes
from trainer.data.table.formats.assembly import Header, assemble
from trainer.errors import Problems, refuse
from trainer.wording import quoted

_CELLS_AT_ONCE = 2**18


def read_parquet(data: bytes, path: Path, key: str, notices: list[str]) -> Table:
    try:
        header, cells, rows = _read(data, path, key, notices)
    except (pa.ArrowException, OSError) as error:
        raise refuse(key, f"{path} cannot be read as Parquet: {error}") from None
    problems = Problems()
    table = Table(path, *assemble(header, cells, np.arange(1, rows + 1), problems, notices))
    problems.raise_if_any()
    return table


def _read(
    data: bytes, path: Path, key: str, notices: list[str]
) -> tuple[Header, list[pa.ChunkedArray], int]:
    file = parquet.ParquetFile(pa.BufferReader(data), pre_buffer=False)
    rows, width = file.metadata.num_rows, file.metadata.num_columns
    check_size(rows, width, path, key)
    fields = {}
    for at, field in enumerate(_flattened(file.schema_arrow.empty_table()).schema):
        if _is_binary(field.type):
            notices.append(f"{path.name}: column {quoted(field.name)} is binary, and was skipped.")
        elif not field.name.startswith("__index_level_"):  # pandas' unnamed index
            fields[at] = field

    chunks: list[list[pa.StringArray]] = [[] for _ in fields]
    size = 0
    for batch in file.iter_batches(max(1, _CELLS_AT_ONCE // max(1, width)), use_threads=False):
        flat = _flattened(pa.Table.from_batches([batch]))
        for at, texts in zip(fields, chunks, strict=True):
            texts.append(_as_text(flat.column(at).combine_chunks()))
            size += texts[-1].nbytes - 4 * len(batch)
        check_bytes(size, path, key)
    kinds = [field.type for field in fields.values()]
    typed = {
        at for at, kind in enumerate(kinds) if types.is_floating(kind) or types.is_decimal(kind)
    }
    header = Header(path, [field.name for field in fields.values()], "row", typed=typed)
    return header, [pa.chunked_array(texts, pa.string()) for texts in chunks], rows


def _flattened(table: pa.Table) -> pa.Table:
    while any(types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    return table


def _is_binary(kind: pa.DataType) -> bool:
    tests = (types.is_binary, types.is_large_binary, types.is_fixed_size_binary)
    return any(test(kind) for test in tests)


def _as_text(values: pa.Array) -> pa.StringArray:
    """Arrow spells a float with the fewest digits that give it back, as a CSV would."""
    kind = values.type
    if types.is_timestamp(kind) and kind.tz:
        values = values.cast(pa.timestamp(kind.unit))  # UTC
    if not (types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType)):
        return values.cast(pa.string())
    texts = [
        None if value is None else json.dumps(value, ensure_ascii=False, default=str)
        for value in values.to_pylist()
    ]
    return pa.array(texts, pa.string())
