"""Finds the pictures in a folder, and takes their classes from its subfolders."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from trainer.data.cells import Column
from trainer.data.examples import MAX_CLASSES, LabelCells
from trainer.data.formats.pictures.decode import SUFFIXES
from trainer.data.formats.pictures.files import PictureFiles
from trainer.data.formats.pictures.layout import (
    Relative,
    by_subfolder,
    named_parts,
    parts_within_classes,
    plainly_named_parts,
    refuse_unclear_classes,
)
from trainer.data.formats.pictures.masks import refuse_masks
from trainer.data.spelling import value_key
from trainer.data.splits import TRAIN
from trainer.errors import refuse
from trainer.wording import counted, listing

MAX_FILES = 5_000_000
_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir"})
_LAYOUT = "Put the pictures of each class in a folder of its name, or list them in a table."

Layout = Literal["auto", "classes", "plain names"]
"""`data.layout`, or `auto` under rules that infer no layout."""
_Folder = tuple[Path, list[Relative]]


@dataclass(frozen=True)
class _FolderNames(Column):
    def where(self, row: int) -> str:
        return str(self.path / self.text(row))

    def place(self, row: int) -> str:
        return self.where(row)


def all_pictures(path: Path, key: str, notices: list[str]) -> PictureFiles:
    """One picture, or all that are anywhere below a folder, each of the class of its own folder."""
    if path.is_dir():
        return files_in(path, walk(path, key, notices))
    return files_in(path.parent, [(path.name,)])


def unlabelled_parts(folder: Path, key: str, notices: list[str]) -> dict[str, PictureFiles]:
    """The pictures of a folder that has no classes, by split. Empty if it may have classes."""
    remarks: list[str] = []
    inner, pictures = _unwrapped(folder, walk(folder, key, remarks), every=True)
    subfolders = by_subfolder(pictures)
    if len(subfolders) < 2:
        notices += remarks
        return {TRAIN: files_in(inner, pictures)}
    names = named_parts(inner, subfolders)
    if (
        TRAIN not in names
        or len(by_subfolder(_unwrapped(inner, subfolders[names[TRAIN]], every=True)[1])) > 1
    ):
        return {}
    notices += remarks
    if others := len(pictures) - sum(len(subfolders[name]) for name in names.values()):
        notices.append(f"{inner}: left out {counted(others, 'picture')} in no part.")
    return {part: files_in(inner / name, subfolders[name]) for part, name in names.items()}


def parts_of_folder(
    folder: Path, key: str, layout: Layout, classes: Sequence[str], notices: list[str]
) -> dict[str, PictureFiles]:
    """The pictures of a folder by split and class. `classes` are those of a trained model."""
    pictures = walk(folder, key, notices)
    subfolders = by_subfolder(pictures)
    if not subfolders and key != TRAIN:
        return {key: files_in(folder, pictures)}
    if layout == "auto":
        refuse_masks(folder, pictures, key)
        no_class = bool(classes) and {*map(value_key, classes)}.isdisjoint(
            map(value_key, subfolders)
        )
        folder, pictures = _unwrapped(folder, pictures, every=key == TRAIN or no_class)
        subfolders = by_subfolder(pictures)
        names = named_parts(folder, subfolders)
        if not names and (within := parts_within_classes(subfolders)):
            if others := len(pictures) - sum(map(len, within.values())):
                notices.append(f"{folder}: left out {counted(others, 'picture')} in no part.")
            return {part: files_in(folder, own) for part, own in within.items()}
        if not names and key == TRAIN:
            refuse_unclear_classes(folder, subfolders, key)
    else:
        names = plainly_named_parts(folder, list(subfolders)) if layout == "plain names" else {}
    if not names:
        return {TRAIN: _by_class(folder, pictures, key, notices)}
    if left_out := [name for name in subfolders if name not in names.values()]:
        notices.append(
            f"{folder}: left out {listing(left_out)}, beside {listing([*names.values()])}."
        )
    if loose := sum(len(picture) == 1 for picture in pictures):
        notices.append(f"{folder}: left out {counted(loose, 'picture')} in no class's folder.")
    found = {part: (folder / name, subfolders[name]) for part, name in names.items()}
    if layout == "auto":
        found = _unwrapped_parts(found)
    parts = {}
    for part, (own, inside) in found.items():
        if part == (TRAIN if TRAIN in found else next(iter(found))) or by_subfolder(inside):
            parts[part] = _by_class(own, inside, key, notices)
        else:
            notices.append(f"{own} has no class folders, and is left out.")
    return parts


def _unwrapped(folder: Path, pictures: list[Relative], every: bool) -> _Folder:
    """Enters folders that hold just one other, as unpacking an archive leaves them.

    Unless `every`, the inner one must repeat the outer one's name: a held-out set may be one class.
    """
    while min(map(len, pictures)) > 2 and len(inner := by_subfolder(pictures)) == 1:
        ((name, inside),) = inner.items()
        if not (every or name == folder.name):
            break
        folder, pictures = folder / name, inside
    return folder, pictures


def _unwrapped_parts(parts: dict[str, _Folder]) -> dict[str, _Folder]:
    """Unwrap each split's folder: `train/images/cat` shows that `val/images` is no class either."""
    every = TRAIN in parts and _unwrapped(*parts[TRAIN], every=True)[0] != parts[TRAIN][0]
    unwrapped = {part: _unwrapped(*own, every=every) for part, own in parts.items()}
    for part, (folder, pictures) in unwrapped.items():
        if {picture[:-1] for picture in pictures} == {(folder.name,)}:  # unlabelled, in test/test
            unwrapped[part] = folder / folder.name, [picture[1:] for picture in pictures]
    return unwrapped


def _by_class(folder: Path, pictures: list[Relative], key: str, notices: list[str]) -> PictureFiles:
    classes = by_subfolder(pictures)
    if not classes:
        raise refuse(key, f"{folder} has pictures, and no class folders. {_LAYOUT}")
    if key == TRAIN and len(classes) > MAX_CLASSES:
        reason = f"{folder} has {len(classes):,} class folders; the limit is {MAX_CLASSES:,}."
        raise refuse(key, reason)
    if loose := [picture[0] for picture in pictures if len(picture) == 1]:
        notices.append(
            f"{folder}: left out {counted(len(loose), 'picture')} in no class's folder: "
            f"{listing(loose, most=3)}."
        )
    entries = [entry for entry in _entries(folder) if entry.is_dir()]
    if empty := [entry.name for entry in entries if entry.name not in classes]:
        notices.append(f"{folder}: there is no picture in {listing(empty)}.")
    return files_in(folder, [picture for picture in pictures if len(picture) > 1])


def files_in(folder: Path, pictures: list[Relative]) -> PictureFiles:
    files = [folder.joinpath(*picture) for picture in pictures]
    names = [_as_text("/".join(picture)) for picture in pictures]
    return PictureFiles(
        folder,
        files,
        {"path": names},
        partial(_labels, folder, pictures),
        in_class_folders=len(by_subfolder(pictures)) > 1,
    )


def _labels(folder: Path, pictures: list[Relative]) -> LabelCells:
    names = [_as_text(path[0] if len(path) > 1 else folder.name).strip() for path in pictures]
    parent = folder if len(pictures[0]) > 1 else folder.parent
    column = _FolderNames(parent, "folder", pa.array(names), np.arange(len(names)))
    return LabelCells.of(column, "each folder is a class", verbatim=True)


def walk(
    folder: Path, key: str, notices: list[str], most_folders: int | None = None
) -> list[Relative]:
    """List the pictures below a folder, entering `most_folders` of each folder at most."""
    pictures: list[Relative] = []
    others: list[str] = []
    for file in _below(folder, (), frozenset(), most_folders):
        if Path(file[-1]).suffix.lower() in SUFFIXES:
            pictures.append(file)
        else:
            others.append("/".join(file))
        if len(pictures) + len(others) > MAX_FILES:
            raise refuse(key, f"{folder} has more than {MAX_FILES:,} files, which is the limit.")
    if not pictures:
        found = f" It has {listing(others, most=5)}." if others else ""
        reason = f"{folder} has no pictures.{found} If it is other data, name a file, or data.type."
        raise refuse(key, reason)
    if others:
        notices.append(
            f"{folder}: ignored {counted(len(others), 'file')} not named like a picture: "
            f"{listing(others, most=3)}."
        )
    return pictures


def _below(
    folder: Path, relative: Relative, above: frozenset[Path], most: int | None
) -> Iterator[Relative]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return
    entered = 0
    for entry in _entries(folder):
        if not entry.is_dir():
            yield (*relative, entry.name)
        elif entered != most:
            entered += 1
            yield from _below(Path(entry.path), (*relative, entry.name), above | {real}, most)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder, in an order that is the same on every file system."""
    try:
        with os.scandir(folder) as found:
            entries = [e for e in found if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise refuse(str(folder), f"The folder cannot be read: {error.strerror}.") from None
    return sorted(entries, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))


def _as_text(name: str) -> str:
    """Make a file's name printable, as it need not be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
