"""From a path to a `Table` of text, whatever the format."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from trainer.data.table import table_file
from trainer.data.table.cells import Table
from trainer.data.table.decode import read_bytes, to_text, unpacked_blocks
from trainer.data.table.false_rows import refuse_false_rows
from trainer.data.table.formats.delimited import read_delimited
from trainer.data.table.formats.json_lines import is_json, read_json
from trainer.data.table.formats.parquet import PARQUET_MAGIC, read_parquet
from trainer.data.table.formats.workbook import ZIP_MAGIC, read_workbook
from trainer.data.table.parts import find_parts, join, with_partitions
from trainer.data.table.remarks import the_first
from trainer.data.table.table_file import TableFile
from trainer.data.unsupported import refuse_tagged_words
from trainer.schema.data import DataSpec
from trainer.schema.data.reading import ReadingSpec


def read_table(
    path: Path,
    key: str,
    expected: Collection[str],
    notices: list[str],
    spec: DataSpec | None = None,
) -> Table:
    """The non-empty rows of the file, folder or pattern of files that config `key` names.

    `expected` are column names, which help to find the header.
    """
    options = spec if isinstance(spec, ReadingSpec) else ReadingSpec()
    whole = TableFile(path, key, expected, options, [])
    files = find_parts(path, key)
    if len(files) > 1:
        _check_unpacked_size(whole, files)
        notices.append(f"{path.name}: {len(files):,} files, {files[0].name} to {files[-1].name}.")
    tables, rows, size = [], 0, 0
    for file in files:
        table = _read_file(replace(whole, path=file))
        if len(table):
            refuse_false_rows(table)
            tables.append(table := with_partitions(table, whole))
            rows += len(table)
            size += sum(column.cells.nbytes - 4 * len(table) for column in table.columns.values())
            whole.check_size(rows, len(table.columns), size)
    if not tables:
        raise whole.refuse("has no rows: the table is empty.")
    notices += the_first(whole.notices)
    return tables[0] if len(tables) == 1 else join(path, tables)


def _check_unpacked_size(whole: TableFile, files: list[Path]) -> None:
    """Unpacking is much faster than parsing, so the parts are measured first."""
    size = 0
    for file in files:
        for block in unpacked_blocks(file, whole.key):
            size += len(block)
            whole.check_bytes(size)
    whole.check_memory(2 * size)


def _read_file(file: TableFile) -> Table:
    """The contents tell the format, as names often do not."""
    path, key, options = file.path, file.key, file.options
    data = read_bytes(path, key, table_file.MAX_BYTES, "a table")
    if data.startswith(ZIP_MAGIC):
        return read_workbook(data, file)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise file.refuse("is an xls workbook, or one with a password. Save it as xlsx or CSV.")
    if options.sheet and key == "data.path":
        file.notices.append(f"{path.name} is no workbook, so data.sheet does not apply to it.")
    if data.startswith(PARQUET_MAGIC):
        return read_parquet(data, file)
    data = to_text(data, path, key, options.encoding, file.notices)
    if is_json(data, path):
        return read_json(data, file)
    if options.header == "auto":
        refuse_tagged_words(data, path, key)
    return read_delimited(data, file)
