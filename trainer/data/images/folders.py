"""Finds the pictures in a folder, and takes their classes from its subfolders."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from trainer.data.answers import Answers
from trainer.data.images.decode import SUFFIXES
from trainer.data.images.files import PictureFiles
from trainer.data.labels import MAX_CLASSES
from trainer.data.parts import PART_WORDS, TRAIN
from trainer.data.table.cells import Column
from trainer.errors import refuse
from trainer.wording import counted, listing

MAX_FILES = 5_000_000
_LITTER = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir"})
_LAYOUT = "Put the pictures of each class in a folder of its name, or list them in a table."

Relative = tuple[str, ...]


@dataclass(frozen=True)
class _FolderNames(Column):
    def where(self, row: int) -> str:
        return str(self.path / self.text(row))

    def place(self, row: int) -> str:
        return self.where(row)


def all_pictures(path: Path, key: str, notices: list[str]) -> PictureFiles:
    """One picture, or all that are anywhere below a folder, each of the class of its own folder."""
    if path.is_dir():
        return _files(path, _walk(path, key, notices))
    return _files(path.parent, [(path.name,)])


def parts_of_folder(folder: Path, key: str, notices: list[str]) -> dict[str, PictureFiles]:
    pictures = _walk(folder, key, notices)
    subfolders = _by_subfolder(pictures)
    if not subfolders and key != TRAIN:
        return {key: _files(folder, pictures)}
    names = _part_folders(folder, subfolders)
    if not names:
        return {TRAIN: _by_class(folder, pictures, key, notices)}
    if others := [name for name in subfolders if name not in names.values()]:
        notices.append(
            f"{folder}: left out {listing(others)}, beside {listing([*names.values()])}."
        )
    if loose := sum(len(picture) == 1 for picture in pictures):
        notices.append(f"{folder}: left out {counted(loose, 'picture')} in no class's folder.")
    parts = {}
    for part, name in names.items():
        if part == TRAIN or _by_subfolder(subfolders[name]):
            parts[part] = _by_class(folder / name, subfolders[name], key, notices)
        else:
            notices.append(f"{folder / name} has no class folders, and is left out.")
    return parts


def _part_folders(folder: Path, subfolders: dict[str, list[Relative]]) -> dict[str, str]:
    """Empty if the subfolders are classes, of which `train` may be one, beside `bus`."""
    names: dict[str, list[str]] = defaultdict(list)
    for name in subfolders:
        if part := PART_WORDS.get(name.lower()):
            names[part].append(name)
    if TRAIN not in names or (len(names) == 1 and len(subfolders) > 1):
        return {}
    for alike in names.values():
        if len(alike) > 1:
            raise refuse(str(folder), f"{listing(alike)} stand for the same part. Keep one.")
    return {part: name for part, (name,) in names.items()}


def _by_class(folder: Path, pictures: list[Relative], key: str, notices: list[str]) -> PictureFiles:
    classes = _by_subfolder(pictures)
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
    return _files(folder, [picture for picture in pictures if len(picture) > 1])


def _files(folder: Path, pictures: list[Relative]) -> PictureFiles:
    files = [folder.joinpath(*picture) for picture in pictures]
    names = [_as_text("/".join(picture)) for picture in pictures]
    return PictureFiles(folder, files, {"path": names}, partial(_labels, folder, pictures))


def _labels(folder: Path, pictures: list[Relative]) -> Answers:
    names = [_as_text(path[0] if len(path) > 1 else folder.name).strip() for path in pictures]
    parent = folder if len(pictures[0]) > 1 else folder.parent
    column = _FolderNames(parent, "folder", pa.array(names), np.arange(len(names)))
    return Answers.of(column, "each folder is a class", verbatim=True)


def _by_subfolder(pictures: list[Relative]) -> dict[str, list[Relative]]:
    subfolders = defaultdict(list)
    for picture in pictures:
        if len(picture) > 1:
            subfolders[picture[0]].append(picture[1:])
    return dict(subfolders)


def _walk(folder: Path, key: str, notices: list[str]) -> list[Relative]:
    pictures: list[Relative] = []
    others: list[str] = []
    for file in _below(folder, (), frozenset()):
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


def _below(folder: Path, relative: Relative, above: frozenset[Path]) -> Iterator[Relative]:
    real = folder.resolve()
    if real in above:  # a link that leads back up
        return
    for entry in _entries(folder):
        if entry.is_dir():
            yield from _below(Path(entry.path), (*relative, entry.name), above | {real})
        else:
            yield (*relative, entry.name)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    """In an order that is the same on every file system."""
    try:
        with os.scandir(folder) as found:
            entries = [e for e in found if e.name[0] != "." and e.name.lower() not in _LITTER]
    except OSError as error:
        raise refuse(str(folder), f"The folder cannot be read: {error.strerror}.") from None
    return sorted(entries, key=lambda entry: (unicodedata.normalize("NFC", entry.name), entry.name))


def _as_text(name: str) -> str:
    """A file's name need not be UTF-8."""
    return os.fsencode(name).decode(errors="backslashreplace")
