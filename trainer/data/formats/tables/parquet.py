"""Reads Parquet. A few bytes of it can stand for gigabytes, so sizes are checked before values."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet, types

from trainer.data.cells import Floats, Table
from trainer.data.formats.tables import table_file
from trainer.data.formats.tables.assembly import TableHeader, assemble_table
from trainer.data.formats.tables.json_values import without_nulls
from trainer.data.formats.tables.table_file import TableFile
from trainer.wording import quoted

PARQUET_MAGIC = (b"PAR1\x15", b"PAR1\x19")

_VALUES_AT_ONCE = 2**18
_ROWS_MEASURED_AT_ONCE = 256
_MEMORY_PER_VALUE = 16
_MEMORY_PER_OBJECT = 100
_SHORTEST_ITEM = len(", 0")
_NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}


def read_parquet(data: bytes, file: TableFile) -> Table:
    try:
        header, cells, rows = _read(pa.BufferReader(data), file)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise file.refuse(f"cannot be read as Parquet: {error}") from None
    return assemble_table(header, cells, np.arange(1, rows + 1), file)


def _read(
    source: pa.BufferReader, file: TableFile
) -> tuple[TableHeader, list[pa.ChunkedArray], int]:
    reader = _open(source, file)
    schema = _flattened(pa.Table.from_batches([], reader.schema_arrow), file).schema
    # pandas' unnamed index is no column.
    texts: dict[int, list[pa.StringArray]] = {
        at: [] for at, name in enumerate(schema.names) if not name.startswith("__index_level_")
    }
    ticks: dict[int, list[Floats]] = {at: [] for at in texts if types.is_duration(schema[at].type)}
    rows = size = 0
    for number in range(reader.num_row_groups):
        group = _flattened(reader.read_row_group(number, use_threads=False), file)
        rows += len(group)
        for at in [at for at in texts if not all(map(_is_text_or_value, group[at].chunks))]:
            name = quoted(schema.names[at])
            file.notices.append(f"{file.path.name}: column {name} is binary, and was skipped.")
            del texts[at]
        unpacked = sum(_unpacked_bytes(chunk) for at in texts for chunk in group[at].chunks)
        file.check_size(rows, len(texts), size + unpacked)
        for at, counts in ticks.items():
            counts.append(group[at].cast(pa.int64()).to_numpy().astype(np.float64))
        for at, pieces in texts.items():
            for piece in _pieces(group[at], file):
                pieces.append(as_text(piece, file.verbatim))
                size += pieces[-1].nbytes - 4 * len(piece)
                file.check_size(rows, len(texts), size)
    kinds = [schema.types[at] for at in texts]
    typed = {at for at, t in enumerate(kinds) if types.is_floating(t) or types.is_decimal(t)}
    counted = {at: np.concatenate(ticks[own]) for at, own in enumerate(texts) if ticks.get(own)}
    header = TableHeader(file.path, [schema.names[at] for at in texts], "row", None, typed, counted)
    return header, [pa.chunked_array(pieces, pa.string()) for pieces in texts.values()], rows


def _open(source: pa.BufferReader, file: TableFile) -> parquet.ParquetFile:
    """A reader that leaves a repeated text stored once, of a file whose row groups fit."""
    plain = parquet.ParquetFile(source, pre_buffer=False)
    metadata = plain.metadata
    # The footer's own total of rows is wrong in the files of some old writers.
    groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
    rows = sum(group.num_rows for group in groups)
    file.check_size(rows, metadata.num_columns)
    values, needed, expanding = 0, [0] * len(groups), {}
    for at, column in enumerate(map(metadata.schema.column, range(metadata.num_columns))):
        chunks = [group.column(at) for group in groups]
        values += sum(chunk.num_values for chunk in chunks)
        for number, chunk in enumerate(chunks):
            each = _MEMORY_PER_VALUE + max(0, column.length)
            needed[number] += 2 * chunk.total_uncompressed_size + each * chunk.num_values
        if column.logical_type.type in ("STRING", "JSON"):
            file.check_bytes(
                sum(chunk.total_uncompressed_size - 8 * chunk.num_values for chunk in chunks)
            )
        encodings = {encoding for chunk in chunks for encoding in chunk.encodings}
        if column.logical_type.type == "JSON" or any("BYTE_ARRAY" in e for e in encodings):
            expanding[at] = column.path  # Arrow cannot read these as dictionaries
    if values > table_file.MAX_CELLS:
        raise file.refuse(f"has more than {table_file.MAX_CELLS:,} values, the limit for a table.")
    # Spelling lists out is slow, so those that cannot fit are refused by their count.
    further_items = values - rows * metadata.num_columns
    file.check_size(rows, metadata.num_columns, _SHORTEST_ITEM * max(0, further_items))
    file.check_memory(max(needed, default=0))
    if expanding:
        size, names = 0, list(expanding.values())
        for batch in plain.iter_batches(_ROWS_MEASURED_AT_ONCE, columns=names, use_threads=False):
            size += batch.nbytes
            file.check_bytes(size)
        file.check_size(size=size)
    others = [at for at in range(metadata.num_columns) if at not in expanding]
    return parquet.ParquetFile(source, metadata=metadata, read_dictionary=others, pre_buffer=False)


def _flattened(table: pa.Table, file: TableFile) -> pa.Table:
    whole = []
    for at, field in reversed(list(enumerate(table.schema))):
        if types.is_struct(field.type) and file.keeps_whole(field.name, field.type.names):
            whole.append((field, table[at]))
            table = table.remove_column(at)
    while any(types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    for field, column in reversed(whole):
        table = table.append_column(field, column)
    return table


def _is_text_or_value(values: pa.Array) -> bool:
    """Whether a column is not binary. Bytes that are UTF-8 count as text: not all is marked."""
    if types.is_dictionary(values.type):
        values = values.dictionary
    tests = (types.is_binary, types.is_large_binary, types.is_fixed_size_binary)
    if not any(test(values.type) for test in tests):
        return True
    try:
        return not pc.any(pc.match_substring(values.cast(pa.string()), "\0")).as_py()
    except pa.ArrowInvalid:
        return False


def _leaves(values: pa.Array) -> Iterator[pa.Array]:
    """The arrays of plain values in lists, maps and structs."""
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        yield from _leaves(values.storage)
    elif types.is_struct(kind):
        for field in values.flatten():
            yield from _leaves(field)
    elif types.is_map(kind):
        start, end = values.offsets[0].as_py(), values.offsets[-1].as_py()
        yield from _leaves(values.values[start:end])
    elif types.is_nested(kind):
        yield from _leaves(values.flatten())
    else:
        yield values


def _unpacked_bytes(values: pa.Array) -> int:
    """The size of the dictionary-encoded texts, once each repeat is spelt out."""
    repeated = (leaf for leaf in _leaves(values) if types.is_dictionary(leaf.type))
    lengths = (pc.binary_length(leaf.dictionary).take(leaf.indices) for leaf in repeated)
    return sum(pc.sum(each).as_py() or 0 for each in lengths)


def _pieces(column: pa.ChunkedArray, file: TableFile) -> Iterator[pa.Array]:
    """Cut a column into pieces that are small enough to become Python objects."""
    pending = column.chunks[::-1]
    while pending:
        values = pending.pop()
        count = max(len(values), sum(map(len, _leaves(values))))
        if count > _VALUES_AT_ONCE and (half := len(values) // 2):
            pending += [values[half:], values[:half]]
        else:
            if types.is_nested(values.type):
                file.check_memory(_MEMORY_PER_OBJECT * count + 4 * _unpacked_bytes(values))
            yield values


def as_text(values: pa.Array, verbatim: bool) -> pa.StringArray:
    """Spell values as a CSV would: a float with the fewest digits that give it back."""
    kind = values.type
    texts: list[Any]
    if types.is_duration(kind):
        counts, unit = values.cast(pa.int64()).to_pylist(), _NANOSECONDS[kind.unit]
        texts = [None if count is None else _spell_duration(count * unit) for count in counts]
    elif types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        texts = [
            None if value is None else json.dumps(value, ensure_ascii=False, default=str)
            for value in (without_nulls(values.to_pylist()) if verbatim else values.to_pylist())
        ]
    else:
        return values.cast(pa.string())
    return pa.array(texts, pa.string())


def _spell_duration(nanoseconds: int) -> str:
    """Write a duration as pandas does: `0 days 01:02:03.5`, or `-1 days +23:00:00`."""
    seconds, fraction = divmod(nanoseconds, 10**9)
    days, seconds = divmod(seconds, 86_400)
    clock = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    return f"{days} days {'+' * (days < 0)}{clock}" + f".{fraction:09}".rstrip("0").rstrip(".")
