"""Pictures with their masks, from a folder or from a table of paths."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.data.cells import Column, Indices, Table
from trainer.data.examples import TableExamples
from trainer.data.formats.pictures.files import PictureFiles, decoding_threads, refuse_broken
from trainer.data.formats.pictures.folders import files_in, walk
from trainer.data.formats.pictures.layout import MOST_PARTS, Relative, as_splits, part_of
from trainer.data.formats.pictures.listed import listed_pictures, locate, names_pictures
from trainer.data.formats.pictures.mask_names import Pair, Sides, divide, pair_up
from trainer.data.formats.pictures.masks import find_masks, names_masks
from trainer.data.formats.tables.reading import read_table
from trainer.data.saved import CURRENT_RULES
from trainer.data.splits import TRAIN
from trainer.errors import InputError, Problem, refuse
from trainer.schema.data.reading import ReadingSpec
from trainer.wording import counted, listing, quoted

_HEAD_BYTES = 2**16
_TWO_PICTURES = re.compile(rb"(?i)(?:\.(?:png|jpe?g|tiff?|bmp|gif|webp|p[bgpn]m)\b[^\n.]*){2}")
_PACKED_TABLES = (".parquet", ".xlsx", ".gz")
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view())
_LAYOUT = (
    "Put the pictures in images/ and masks of the same names in masks/, or name the masks' folder "
    "in data.label, or list both in a table."
)

Result = TypeVar("Result")


@dataclass(eq=False)
class MaskedPictures(PictureFiles):
    """Pictures that are a file each, as are their masks."""

    masks: list[Path | None] = field(default_factory=list)
    mask_column: str | None = None
    reason: str = ""
    """Why they are taken for that."""

    @property
    def with_mask(self) -> Indices:
        return np.flatnonzero([mask is not None for mask in self.masks])

    def names(self, rows: Indices) -> list[str]:
        """The pictures' paths, as short as where they were found allows."""
        known = self.carried[self.path_column or "path"]
        return [known[row] for row in rows]

    def read_masks(self, read: Callable[[int, Path], Result], rows: Indices) -> list[Result]:
        """Call `read` with each row and its mask. Masks that it cannot use are refused by name."""
        files = [mask or Path() for mask in self.masks]
        masks = PictureFiles(self.path, files, {}, self.labels, listed_in=self.listed_in)
        broken: list[Problem] = []

        def attempt(row: int) -> Result | None:
            return masks.attempt(partial(read, row), broken, row)

        with decoding_threads() as pool:
            results = list(pool.map(attempt, rows.tolist()))
        refuse_broken(sorted(broken, key=lambda problem: problem.subject), self.path)
        return [result for result in results if result is not None]


def holds_masks(
    path: Path, image: str | None, label: str | None, options: ReadingSpec | None = None
) -> bool:
    """Say at little cost whether a folder or a table has masks. Faults are left to the reader."""
    with suppress(InputError, OSError):
        if path.is_dir():
            files = walk(path, TRAIN, [], most_folders=MOST_PARTS + 1)
            if label:
                return bool(pair_up(path, divide(path, files, image, label)))
            return find_masks(path, files) is not None
        if path.is_file() and _may_list_masks(path, label):
            table = read_table(path, TRAIN, [name for name in (image, label) if name], [], options)
            return _columns(table, image, label) is not None
    return False


def _may_list_masks(path: Path, label: str | None) -> bool:
    if path.suffix.lower() == ".parquet" and not label:
        with suppress(pa.ArrowException):
            # A corpus may have an `attention_mask` of numbers, and is too large to read for that.
            texts = (each for each in pq.read_schema(path) if each.type in _TEXT_TYPES)
            return any("mask" in each.name.lower() for each in texts)
    if path.suffix.lower() in _PACKED_TABLES:
        return "mask" in (label or "").lower()
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).replace(b"\0", b"")
    return bool(_TWO_PICTURES.search(re.sub(rb"\.+(?=[/\\\d_-])", b"", head)))


def pairs_in_folder(
    folder: Path, key: str, image: str | None, label: str | None, notices: list[str]
) -> dict[str, MaskedPictures]:
    """The pictures of a folder that have a mask, by split."""
    sides = divide(folder, walk(folder, key, notices), image, label)
    if not (pairs := pair_up(folder, sides)):
        found = f" None goes with a mask such as {_shown(sides.masks[:1])}." if sides.masks else ""
        raise refuse(key, f"{folder} has no picture with a mask.{found} {_LAYOUT}")
    paired = {file for pair in pairs for file in pair}
    for files, noun, other in (
        (sides.pictures, "picture", "mask"),
        (sides.masks, "mask", "picture"),
    ):
        if lone := [file for file in files if file not in paired]:
            left_out = f"left out {counted(len(lone), noun)} with no {other}"
            notices.append(f"{folder}: {left_out}: {_shown(lone)}.")
    parts: dict[str | None, list[Pair]] = defaultdict(list)
    for picture, mask in pairs:
        parts[part_of(picture[:-1])].append((picture, mask))
    if TRAIN in parts and None in parts:
        notices.append(f"{folder}: left out {counted(len(parts.pop(None)), 'picture')} in no part.")
    splits = as_splits({part or TRAIN: own for part, own in parts.items()})
    return {part: _in_folder(folder, own) for part, own in splits.items()}


def _in_folder(folder: Path, pairs: list[Pair]) -> MaskedPictures:
    pictures, (picture, mask) = files_in(folder, [picture for picture, _ in pairs]), pairs[0]
    return MaskedPictures(
        folder,
        pictures.files,
        pictures.carried,
        pictures.labels,
        masks=[folder.joinpath(*mask) for _, mask in pairs],
        reason=f"the pictures have masks, as {_shown([mask])} is of {_shown([picture])}",
    )


def _shown(files: Iterable[Relative]) -> str:
    return listing(["/".join(file) for file in files], most=3)


def without_masks(
    folder: Path, key: str, image: str | None, label: str | None, notices: list[str]
) -> PictureFiles:
    """The pictures to predict that are anywhere below a folder, which may have masks too."""
    files = walk(folder, key, notices)
    for names in dict.fromkeys([(image, label), (None, None)]):
        with suppress(InputError):
            sides = divide(folder, files, *names)
            if _are_paired(folder, sides):
                notices.append(f"{folder}: passed over masks such as {_shown(sides.masks[:1])}.")
                return files_in(folder, sides.pictures)
    return files_in(folder, files)


def _are_paired(folder: Path, sides: Sides) -> bool:
    """Whether the masks are those of pictures, and not just named like masks."""
    try:
        return bool(pair_up(folder, sides))
    except InputError:  # a picture has several
        return True


def pairs_in_table(rows: TableExamples, image: str | None, label: str | None) -> MaskedPictures:
    """The pictures and masks that a table names, by paths that start at its folder."""
    table = rows.table
    for key, name in {"data.image": image, "data.label": label}.items():
        if name and not table.find(name):
            table.named(name, key)
    if (found := _columns(table, image, label)) is None:
        raise refuse(
            "data.label",
            "Name the column of the masks' paths, and in data.image that of the pictures'. "
            f"{table.path.name} has: {listing(list(table.columns), most=30)}",
        )
    paths, masks = found
    pictures = listed_pictures(rows, paths.name, None, others=(), strict=True, rules=CURRENT_RULES)
    cells = zip(masks.cells.to_pylist(), masks.present(), strict=True)
    return MaskedPictures(
        table.path,
        pictures.files,
        pictures.carried,
        pictures.labels,
        paths.name,
        rows,
        masks=[locate(table.path.parent, t, CURRENT_RULES) if has else None for t, has in cells],
        mask_column=masks.name,
        reason=f"column {quoted(masks.name)} names the masks of {quoted(paths.name)}",
    )


def pictures_column(table: Table) -> str | None:
    """The column of the pictures, if another is named as one of masks."""
    return found[0].name if (found := _columns(table, None, None)) else None


def _columns(table: Table, image: str | None, label: str | None) -> tuple[Column, Column] | None:
    """The column of the pictures and that of the masks, if it is clear which they are."""
    listed = [c for c in table.columns.values() if c.present().any() and _names_files(c)]
    named = table.find(image) if image else None
    if label:
        masks = [column for column in listed if column is table.find(label)]
    else:
        masks = [column for column in listed if names_masks(column.name) and column is not named]
    pictures = [named] if named else [c for c in listed if all(c is not each for each in masks)]
    is_clear = len(pictures) == len(masks) == 1 and pictures[0] is not masks[0]
    return (pictures[0], masks[0]) if is_clear else None


def _names_files(column: Column) -> bool:
    return names_pictures(column.take(np.flatnonzero(column.present())))
