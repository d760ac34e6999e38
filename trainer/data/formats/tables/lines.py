"""Reads a text file as a table of one column, with a text on each line."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from trainer.data.cells import Column, Table
from trainer.data.formats.tables import table_file
from trainer.data.formats.tables.json_lines import is_json
from trainer.data.formats.text_files import read_bytes, to_text
from trainer.data.formats.unpack import unpacked_name
from trainer.errors import refuse


def read_lines(
    path: Path, key: str, name: str, encoding: str | None, notices: list[str]
) -> Table | None:
    """Give the filled lines of a `.txt` file as the column `name`. None for any other file."""
    if not unpacked_name(path.name).lower().endswith(".txt"):
        return None
    data = read_bytes(path, key, table_file.MAX_BYTES, "a table")
    if is_json(text := to_text(data, path, key, encoding, notices), path):
        return None
    lines = {at: t for at, t in enumerate(text.decode().split("\n"), start=1) if t.strip()}
    if not lines:
        raise refuse(key, f"{path} is empty.")
    column = Column(path, name, pa.array([*lines.values()]), np.array([*lines]))
    return Table(path, {name: column}, column.lines)
