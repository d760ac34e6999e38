"""From a path to a `Table` of text, whatever the format."""

import io
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from os.path import commonpath
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import parquet

from trainer.data.cells import Table, as_mask, shortened
from trainer.data.formats.other_tasks import refuse_tagged_words
from trainer.data.formats.tables import table_file
from trainer.data.formats.tables.conll import read_sentences
from trainer.data.formats.tables.delimited import read_delimited
from trainer.data.formats.tables.json_lines import is_json, read_json
from trainer.data.formats.tables.parquet import PARQUET_MAGIC, read_parquet
from trainer.data.formats.tables.parts import find_parts, join, with_partitions
from trainer.data.formats.tables.table_file import TableFile
from trainer.data.formats.tables.workbook import ZIP_MAGIC, read_workbook
from trainer.data.formats.text_files import read_bytes, to_text, unpacked_blocks
from trainer.data.parsing.numbers import NumberReader
from trainer.data.saved import CURRENT_RULES, FileRules
from trainer.errors import InputError, refuse
from trainer.schema.data.reading import ReadingSpec
from trainer.schema.data.tagged import TaggedSpec

_TOTAL = re.compile(r"(?i)(grand )?(totals?|sum):?")


def read_table(
    path: Path,
    key: str,
    expected: Collection[str],
    notices: list[str],
    options: ReadingSpec | None = None,
    rules: FileRules = CURRENT_RULES,
    verbatim: bool = False,
) -> Table:
    """The non-empty rows of the file, folder or pattern of files that config `key` names.

    `expected` are column names, which help to find the header.
    """
    options = options or ReadingSpec()
    for name, checked in (("header", rules.check_header), ("quotes", rules.check_quotes)):
        if not checked and getattr(options, name) == "auto":
            options = options.model_copy(update={name: True})
    whole = TableFile(path, key, expected, options, [], rules, verbatim)
    files = find_parts(path, key, rules)
    if len(files) > 1:
        _check_unpacked_size(whole, files)
        first, last = (file.relative_to(commonpath(files)) for file in (files[0], files[-1]))
        notices.append(f"{path.name}: {len(files):,} files, {first} to {last}.")
    tables, rows, size = [], 0, 0
    for file in files:
        table = _read_file(replace(whole, path=file))
        if len(table):
            _refuse_repeated_header(table)
            _refuse_total_row(table)
            tables.append(with_partitions(table, whole) if rules.partition_folders else table)
            table = tables[-1]
            rows += len(table)
            size += sum(column.cells.nbytes - 4 * len(table) for column in table.columns.values())
            whole.check_size(rows, len(table.columns), size)
    if not tables:
        raise whole.refuse("has no rows: the table is empty.")
    notices += shortened(whole.notices)
    return tables[0] if len(tables) == 1 else join(path, tables)


def read_records(
    records: pa.Table,
    path: Path,
    key: str,
    notices: list[str],
    verbatim: bool = False,
    expected: Collection[str] = (),
) -> Table:
    """Read rows that are in memory just as a Parquet file of them. `path` names them."""
    file = TableFile(path, key, expected, ReadingSpec(), notices, verbatim=verbatim)
    file, content = replace(file, keeps_empty_rows=True), io.BytesIO()
    try:
        parquet.write_table(records, content, compression="none")
    except pa.ArrowException as error:
        raise file.refuse(f"cannot be read as a table: {error}") from None
    if not len(records) or not len(table := read_parquet(content.getvalue(), file)):
        raise file.refuse("has no rows: the table is empty.")
    commas = any(column.holds(",") for column in table.columns.values())
    return replace(table, commas_in_cells=commas)


def _check_unpacked_size(whole: TableFile, files: list[Path]) -> None:
    """Refuse parts that are too large together, before the far slower parsing."""
    size = 0
    for file in files:
        for block in unpacked_blocks(file, whole.key):
            size += len(block)
            whole.check_bytes(size)
    whole.check_memory(2 * size)


def _read_file(file: TableFile) -> Table:
    """Read one file in the format that its contents show, as names often do not."""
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
    if isinstance(options, TaggedSpec):
        if (sentences := read_sentences(data, file)) is not None:
            return sentences
    elif options.header == "auto":
        refuse_tagged_words(data, path, key)
    return read_delimited(data, file)


def _refuse_repeated_header(table: Table) -> None:
    """Refuse a header among the rows, as files that were joined end to end have."""
    repeats = np.ones(len(table), dtype=np.bool_)
    for column in table.columns.values():
        repeats &= as_mask(pc.equal(column.cells, column.name))
        if not repeats.any():
            return
    place = table.any_column.row_place(int(repeats.argmax()))
    raise refuse(place, "This row repeats the header. Remove it.")


def _refuse_total_row(table: Table) -> None:
    """Refuse a last row that says "Total" and holds a column's sum."""
    columns = table.columns.values()
    if len(table) < 3 or not any(_TOTAL.fullmatch(column.text(-1)) for column in columns):
        return
    numbers = NumberReader(table, "auto")
    for column in columns:
        values = None
        with suppress(InputError):
            values = numbers.read(column)
        if values is not None and values[-1] and np.isclose(np.nansum(values[:-1]), values[-1]):
            raise refuse(column.place(-1), "This row is the total of the others. Remove it.")
