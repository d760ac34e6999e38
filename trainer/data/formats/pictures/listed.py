"""Pictures that a table lists by path."""

import os
from collections.abc import Collection
from functools import partial
from pathlib import Path

from trainer.data.cells import Column, Table
from trainer.data.examples import LabelCells, TableExamples
from trainer.data.formats.pictures.decode import SUFFIXES
from trainer.data.formats.pictures.files import PictureFiles
from trainer.data.formats.pictures.masks import TO_SEGMENT
from trainer.data.parsing.dates import CellReader
from trainer.data.saved import CURRENT_RULES, FileRules
from trainer.errors import refuse
from trainer.wording import listing, quoted

_PICTURE_NAME = rf"(?i).*\.({'|'.join(sorted(suffix[1:] for suffix in SUFFIXES))})"


def listed_pictures(
    rows: TableExamples,
    image: str | None,
    label: str | None,
    *,
    others: Collection[str],
    strict: bool,
    rules: FileRules,
) -> PictureFiles:
    """The pictures that a table names, by paths that start at its folder.

    `image`, `label` and `others`, such as weights, name columns. Only if `strict` must `image`
    be there.
    """
    table = rows.table
    labels = table.find(label) if label else None
    rest = [column for column in table.columns.values() if column is not labels]
    if labels and names_pictures(labels) and any(map(names_pictures, rest)):
        reason = f"Column {quoted(labels.name)} holds names of pictures. {TO_SEGMENT}"
        raise refuse("data.label", reason)
    paths = _column_of_paths(table, image, strict)
    if (empty := paths.matches("")).any():
        raise paths.refuse(empty, "names no picture.")
    files = [locate(table.path.parent, text, rules) for text in paths.cells.to_pylist()]
    read_labels = partial(_labels, rows, label, paths, others)
    return PictureFiles(table.path, files, rows.text_of([labels]), read_labels, paths.name, rows)


def pictures_in_column(paths: Column, reader: CellReader) -> PictureFiles:
    """The pictures that one column of a table names, by paths that start at the table's folder."""
    rows = TableExamples(Table(paths.path, {paths.name: paths}, paths.lines), reader)
    files = [locate(paths.path.parent, text, CURRENT_RULES) for text in paths.cells.to_pylist()]
    return PictureFiles(paths.path, files, {}, partial(LabelCells.of, paths), paths.name, rows)


def locate(folder: Path, text: str, rules: FileRules) -> Path:
    if rules.backslash_in_names and os.path.lexists(folder / text):
        return folder / text
    # Path's own expanduser raises on a name such as ~draft.png.
    return folder / os.path.expanduser(text.replace("\\", "/"))  # noqa: PTH111


def _column_of_paths(table: Table, name: str | None, strict: bool) -> Column:
    if name and (strict or table.find(name)):
        return table.find(name) or table.named(name, "data.image")
    likely = list(filter(names_pictures, table.columns.values()))
    if len(likely) == 1:
        return likely[0]
    raise refuse(
        "data.image",
        f"{len(likely) or 'No'} columns of {table.path.name} hold names of pictures. "
        f"Name the one to read, of: {listing(list(table.columns), most=30)}",
    )


def _labels(
    rows: TableExamples, name: str | None, paths: Column, taken: Collection[str]
) -> LabelCells:
    table = rows.table
    if name is None:
        # Where the model was trained on folders, nothing has named the column.
        used = {column.name for column in (paths, *map(table.find, taken)) if column}
        others = [column for column in table.columns.values() if column.name not in used]
        if len(others) != 1:
            columns = listing(list(table.columns), most=30)
            raise refuse(
                "data.label", f"Name the column to predict. {table.path.name} has: {columns}"
            )
        name = others[0].name
    column = table.find(name) or table.named(name, "data.label")
    if column is paths:
        raise refuse("data.label", f"{quoted(name)} holds the pictures' paths.")
    return LabelCells([column], rows.reader)


def names_pictures(column: Column) -> bool:
    """Whether most cells end as the name of a picture's file does."""
    return bool(column.sample().matches(_PICTURE_NAME).mean() > 0.5)
