"""A table that is saved as several files."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from trainer.data.cells import Column, Table, TablePart
from trainer.data.formats.tables.assembly import release_text
from trainer.data.formats.tables.table_file import TableFile
from trainer.data.formats.unpack import unpacked_name
from trainer.data.saved import CURRENT_RULES, FileRules
from trainer.data.spelling import name_key, natural_key
from trainer.data.splits import SPLIT_WORDS
from trainer.errors import refuse
from trainer.wording import listing

MAX_PARTS = 10_000

_BY_PRODUCTS = (".", "_", "~$")  # hidden files, Spark's _SUCCESS, and Excel's lock files
_TABLE_NAME = re.compile(
    r"(?i).*\.(csv|tsv|json|jsonl|ndjson|parquet|parq|pq|xlsx|conllu?)|(part-|0)[-\w]*(\.txt)?"
)
_DOCUMENT_NAME = re.compile(r"(?i).*\.(md|txt|pdf|ya?ml)|readme.*|licen[cs]e.*")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


def find_parts(
    path: Path, key: str, rules: FileRules = CURRENT_RULES, most: int | None = None
) -> list[Path]:
    """The file of this name, the tables in this folder, or the files that match it as a pattern."""
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a long name)
        return _folder_parts(path, key)
    if os.path.lexists(path) or not re.search(r"[*?[]", str(path)):
        return [path]
    root = _root(path)
    pattern = str(path.relative_to(root))
    # Brackets are more often a part of a name than a set of characters.
    for reading in (pattern.replace("[", "[[]"), pattern):
        names = map(Path, glob.iglob(reading, root_dir=root, recursive=True))  # noqa: PTH207
        found = (root / name for name in names if not _is_by_product(name, rules))
        if files := _in_order(filter(Path.is_file, found), path, key, most):
            return files
    raise refuse(key, f"There is no file {path}, and none that matches it as a pattern.")


def holds_only_tables(folder: Path) -> bool:
    """Whether a folder has parts of a table, and beside them nothing but documents."""
    found = False
    for file in files_below(folder):
        found |= (table := _is_table(file))
        if not table and not _DOCUMENT_NAME.fullmatch(file.name):
            return False
    return found


def _root(path: Path) -> Path:
    """The last name in a path or a pattern that exists."""
    return next((known for known in (path, *path.parents) if os.path.lexists(known)), Path())


def _is_by_product(name: Path, rules: FileRules) -> bool:
    unfinished = rules.partition_folders and bool({"_temporary", "_delta_log"} & {*name.parts})
    return unfinished or name.name.startswith(_BY_PRODUCTS)


def _is_table(file: Path) -> bool:
    return bool(_TABLE_NAME.fullmatch(unpacked_name(file.name)))


def files_below(folder: Path) -> Iterator[Path]:
    """The files in a folder and in those inside it, but for hidden ones and other by-products."""
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if "=" in name or not name.startswith(_BY_PRODUCTS)]
        yield from (Path(parent, name) for name in files if not name.startswith(_BY_PRODUCTS))


def _folder_parts(folder: Path, key: str) -> list[Path]:
    if (folder / "_delta_log").is_dir():
        reason = "Its files include deleted and replaced rows. Export it as Parquet."
        raise refuse(key, f"{folder} is a Delta table. {reason}")
    files = _in_order(filter(_is_table, files_below(folder)), folder, key)
    if not files:
        raise refuse(key, f"{folder} is a folder with no CSV, JSON, Parquet or xlsx file.")
    by_role: dict[str | None, str] = {}
    for name in (str(file.relative_to(folder)) for file in files):
        roles = [SPLIT_WORDS.get(word) for word in re.split(r"[\W_]+", name.lower())]
        by_role.setdefault(next(filter(None, roles), None), name)
    if len(by_role) > 1:
        raise refuse(
            key,
            f"{folder} holds training and held-out rows apart: {listing(list(by_role.values()))}. "
            "Name each with its own key: data.path, data.valid and data.test.",
        )
    return files


def _in_order(found: Iterable[Path], path: Path, key: str, most: int | None = None) -> list[Path]:
    most = most or MAX_PARTS
    files = list(islice(found, most + 1))
    if len(files) > most:
        raise refuse(key, f"{path} has more than {most:,} files, the limit for a table.")
    return sorted(files, key=lambda file: (natural_key(str(file)), file))


def with_partitions(part: Table, whole: TableFile) -> Table:
    """The part with a column for each folder such as `city=oslo` that it lies in.

    A folder at or above the path that was given counts only if its column is expected.
    """
    root, columns = _root(whole.path), dict(part.columns)
    for folder in reversed(part.path.parents):
        name, equals, value = map(unquote, folder.name.partition("="))
        counts = root in folder.parents or name_key(name) in whole.expected_keys
        if name and equals and counts and not part.find(name):
            whole.check_size(len(part), len(columns) + 1, len(part) * len(value))
            cells = pa.repeat("" if value == _NO_VALUE else value.strip(), len(part))
            unit = part.any_column.unit
            columns[name] = Column(part.path, name, cells, part.lines, unit, typed=True)
    return replace(part, columns=columns)


def join(pattern: Path, tables: Sequence[Table]) -> Table:
    """One table with the first part's columns. The parts are emptied on the way."""
    first = tables[0]
    names = list(first.columns)
    own_names = [_match_columns(first, table) for table in tables]
    starts = np.cumsum([0, *map(len, tables[:-1])]).tolist()
    parts = tuple(
        TablePart(start, table.path, table.any_column.unit)
        for start, table in zip(starts, tables, strict=True)
    )
    lines = np.concatenate([table.lines for table in tables])
    columns = {}
    for at, name in enumerate(names):
        pieces = [t.columns.pop(own[at]) for t, own in zip(tables, own_names, strict=True)]
        cells = pa.concat_arrays([piece.cells for piece in pieces])
        typed = all(piece.typed or not piece.holds(".") for piece in pieces)
        counted = [piece.ticks for piece in pieces if piece.ticks is not None]
        ticks = np.concatenate(counted) if len(counted) == len(pieces) else None
        columns[name] = Column(pattern, name, cells, lines, parts=parts, typed=typed, ticks=ticks)
        release_text(cells.nbytes)
    # One part with semicolons is enough to put a point in doubt.
    separator = ";" if any(table.separator == ";" for table in tables) else first.separator
    return Table(pattern, columns, lines, separator, any(t.commas_in_cells for t in tables))


def _match_columns(first: Table, table: Table) -> list[str]:
    """What `table` calls each of the first part's columns."""
    found = {name: column.name for name in first.columns if (column := table.find(name))}
    lacking = [name for name in first.columns if name not in found]
    extra = sorted(table.columns.keys() - set(found.values()))
    if lacking or extra or len(found) != len(table.columns):
        differences = {"It lacks": lacking, "It adds": extra}
        details = "".join(f"\n{what}: {listing(n)}" for what, n in differences.items() if n)
        raise refuse(str(table.path), f"Each part needs the columns of {first.path.name}.{details}")
    return list(found.values())
