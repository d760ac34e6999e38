"""From a path to a `Table` of text, whatever the format."""

from collections.abc import Collection
from pathlib import Path

from trainer.data.table.cells import Table, check_size
from trainer.data.table.decode import check_bytes, read_bytes, to_text
from trainer.data.table.false_rows import refuse_false_rows
from trainer.data.table.formats.delimited import read_delimited
from trainer.data.table.formats.json_lines import is_json, read_json
from trainer.data.table.formats.parquet import read_parquet
from trainer.data.table.formats.workbook import read_workbook
from trainer.data.table.parts import find_parts, join
from trainer.data.table.remarks import the_first
from trainer.errors import refuse


def read_table(
    path: Path,
    key: str,
    expected: Collection[str],
    notices: list[str],
    spec: object = None,
) -> Table:
    """The non-empty rows of the file, or the pattern of files, that config `key` names.

    `expected` are column names, which help to find the header.
    """
    sheet = spec if isinstance(spec, str) else getattr(spec, "sheet", None)
    files = find_parts(path, key)
    if len(files) > 1:
        check_bytes(sum(file.stat().st_size for file in files), path, key)
        notices.append(f"{path.name}: {len(files):,} files, {files[0].name} to {files[-1].name}.")
    tables, rows, size = [], 0, 0
    remarks: list[str] = []
    for file in files:
        table = _read_file(file, key, expected, sheet, remarks)
        if len(table):
            refuse_false_rows(table)
            tables.append(table)
            rows += len(table)
            size += sum(column.cells.nbytes - 4 * len(table) for column in table.columns.values())
            check_size(rows, len(table.columns), path, key)
            check_bytes(size, path, key)
    if not tables:
        raise refuse(key, f"{path} has no rows: the table is empty.")
    notices += the_first(remarks)
    return tables[0] if len(tables) == 1 else join(path, tables)


def _read_file(
    path: Path, key: str, expected: Collection[str], sheet: str | None, notices: list[str]
) -> Table:
    """The contents tell the format, as names often do not."""
    data = read_bytes(path, key)
    if data.startswith(b"PK\x03\x04"):
        return read_workbook(data, path, key, expected, sheet, notices)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        reason = f"{path} is an xls workbook, or one with a password. Save it as xlsx or CSV."
        raise refuse(key, reason)
    if sheet and key == "data.path":
        notices.append(f"{path.name} is no workbook, so data.sheet does not apply to it.")
    if data.startswith((b"PAR1\x15", b"PAR1\x19")):
        return read_parquet(data, path, key, notices)
    data = to_text(data, path, notices)
    if is_json(data, path):
        return read_json(data, path, key, notices)
    return read_delimited(data, path, key, expected, notices)
