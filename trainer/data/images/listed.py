"""Pictures that a table lists by path."""

import os
from functools import partial
from pathlib import Path

from trainer.data.answers import Answers
from trainer.data.images.decode import SUFFIXES
from trainer.data.images.files import PictureFiles
from trainer.data.images.masks import NOT_SUPPORTED
from trainer.data.table.cells import Column, Table
from trainer.data.table.numbers import NumberReader
from trainer.data.table.reading import read_table
from trainer.errors import refuse
from trainer.schema.data import DataSpec
from trainer.wording import listing, quoted

_PICTURE_NAME = rf"(?i).*\.({'|'.join(sorted(suffix[1:] for suffix in SUFFIXES))})"


def listed_pictures(
    spec: DataSpec, path: Path, key: str, image: str | None, label: str | None, notices: list[str]
) -> PictureFiles:
    """`image` and `label` name columns. Relative paths start at the table's folder."""
    table = read_table(path, key, [name for name in (image, label) if name], notices, spec)
    answers = table.find(label) if label else None
    others = [column for column in table.columns.values() if column is not answers]
    if answers and _names_pictures(answers) and any(map(_names_pictures, others)):
        reason = f"Column {quoted(answers.name)} holds names of pictures. {NOT_SUPPORTED}"
        raise refuse("data.label", reason)
    paths = _column_of_paths(table, image, strict=key != "input")
    if (empty := paths.matches("")).any():
        raise paths.refuse(empty, "names no picture.")
    # Path's own expanduser raises on a name such as ~draft.png.
    texts = (text.replace("\\", "/") for text in paths.cells.to_pylist())
    files = [path.parent / os.path.expanduser(text) for text in texts]  # noqa: PTH111
    carried = {column.name: column.cells.to_pylist() for column in others}
    labels = partial(_labels, table, label, paths)
    return PictureFiles(path, files, carried, labels, paths.name, paths.row_place)


def _column_of_paths(table: Table, name: str | None, strict: bool) -> Column:
    if name and (strict or table.find(name)):
        return table.find(name) or table.named(name, "data.image")
    likely = list(filter(_names_pictures, table.columns.values()))
    if len(likely) == 1:
        return likely[0]
    raise refuse(
        "data.image",
        f"{len(likely) or 'No'} columns of {table.path.name} hold names of pictures. "
        f"Name the one to read, of: {listing(list(table.columns), most=30)}",
    )


def _labels(table: Table, name: str | None, paths: Column) -> Answers:
    if name is None:
        # Where the model was trained on folders, nothing has named the column.
        others = [column for column in table.columns.values() if column is not paths]
        if len(others) != 1:
            columns = listing(list(table.columns), most=30)
            raise refuse(
                "data.label", f"Name the column to predict. {table.path.name} has: {columns}"
            )
        name = others[0].name
    column = table.find(name) or table.named(name, "data.label")
    if column is paths:
        raise refuse("data.label", f"{quoted(name)} holds the pictures' paths.")
    return Answers(column, NumberReader(table, "auto"))


def _names_pictures(column: Column) -> bool:
    return bool(column.sample().matches(_PICTURE_NAME).mean() > 0.5)
