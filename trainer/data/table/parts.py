"""A table that is saved as several files."""

import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainer.data.spelling import natural_key
from trainer.data.table.cells import Column, Part, Table
from trainer.data.table.formats.assembly import release_text
from trainer.errors import refuse
from trainer.wording import listing

MAX_PARTS = 10_000

_BY_PRODUCTS = ("_", "~$")  # Spark's _SUCCESS, and Excel's lock files


def find_parts(path: Path, key: str) -> list[Path]:
    """The file of this very name or, if there is none, the files that it matches as a pattern."""
    if os.path.lexists(path) or not re.search(r"[*?[]", str(path)):
        return [path]
    root = next((folder for folder in path.parents if os.path.lexists(folder)), Path())
    pattern = str(path.relative_to(root))
    # Brackets are more often a part of a name than a set of characters.
    for reading in (pattern.replace("[", "[[]"), pattern):
        found = (root / name for name in glob.iglob(reading, root_dir=root, recursive=True))  # noqa: PTH207
        files = [
            file for file in found if file.is_file() and not file.name.startswith(_BY_PRODUCTS)
        ]
        if len(files) > MAX_PARTS:
            raise refuse(key, f"{path} matches {len(files):,} files; the limit is {MAX_PARTS:,}.")
        if files:
            return sorted(files, key=lambda file: (natural_key(str(file)), file))
    raise refuse(key, f"There is no file {path}, and none that matches it as a pattern.")


def join(pattern: Path, tables: Sequence[Table]) -> Table:
    """One table with the first part's columns. The parts are emptied on the way."""
    first = tables[0]
    names = list(first.columns)
    own_names = [_match_columns(first, table) for table in tables]
    starts = np.cumsum([0, *map(len, tables[:-1])]).tolist()
    parts = tuple(
        Part(start, table.path, table.any_column.unit)
        for start, table in zip(starts, tables, strict=True)
    )
    lines = np.concatenate([table.lines for table in tables])
    columns = {}
    for at, name in enumerate(names):
        pieces = [t.columns.pop(own[at]) for t, own in zip(tables, own_names, strict=True)]
        cells = pa.concat_arrays([piece.cells for piece in pieces])
        typed = all(piece.typed or not piece.holds(".") for piece in pieces)
        columns[name] = Column(pattern, name, cells, lines, parts=parts, typed=typed)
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
