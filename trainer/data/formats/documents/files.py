"""Finds the files of a corpus."""

import os
import re
import sys
from pathlib import Path

from trainer.data.formats.tables.parts import files_below, find_parts
from trainer.data.formats.text_files import require_file
from trainer.data.formats.unpack import unpacked_name
from trainer.data.spelling import natural_key
from trainer.data.splits import SPLIT_WORDS, TRAIN
from trainer.errors import refuse
from trainer.wording import counted, listing

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx")
PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
_RECORD_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, *PARQUET_SUFFIXES)
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".raw")
_ABOUT_THE_DATA = re.compile(
    r"(?i)(readme|licen[cs]e)(\.\w+)?|(dataset_(infos?|dict)|state|metadata|manifest)\.json"
)


def suffix_of(file: Path) -> str:
    """A file's ending in lower case, without that of its compression."""
    return Path(unpacked_name(file.name)).suffix.lower()


def is_named_as_records(file: Path) -> bool:
    return suffix_of(file) in _RECORD_SUFFIXES


def find_documents(path: Path, key: str, notices: list[str]) -> dict[str, list[Path]]:
    """The files that a name, a folder or a pattern gives, by split. Undivided is `TRAIN`."""
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises on a long name)
        if (path / "_delta_log").is_dir():
            raise refuse(key, f"{path} is a Delta table, whose files include deleted rows.")
        found = sorted(files_below(path), key=lambda file: (natural_key(str(file)), file))
        files = [file for file in found if suffix_of(file) in _RECORD_SUFFIXES + _TEXT_SUFFIXES]
        files = _without_notes(files)
    else:
        found = find_parts(path, key, most=sys.maxsize - 1)
        require_file(found[0], key)
        files = _without_notes(found) or found
    if not files:
        raise refuse(
            key,
            f"{path} is a folder with no file of text, JSON Lines or Parquet. For other endings "
            f"give a pattern, such as '{path.name}/**/*.py'.",
        )
    if left_out := [file.name for file in sorted(set(found) - set(files))]:
        notices.append(f"{key}: left out {counted(len(left_out), 'file')}: {listing(left_out, 4)}.")
    return _by_split(files, path, key) if len(files) > 1 else {TRAIN: files}


def _without_notes(files: list[Path]) -> list[Path]:
    return [file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name)]


def _by_split(files: list[Path], path: Path, key: str) -> dict[str, list[Path]]:
    """Divide files by words in their names, as in `train/a.txt` and `c4-validation.json.gz`."""
    root = Path(os.path.commonpath(files))
    splits: dict[str | None, list[Path]] = {}
    for file in files:
        words = re.split(r"[\W\d_]+", str(file.relative_to(root)).lower())
        splits.setdefault(next(filter(None, map(SPLIT_WORDS.get, words)), None), []).append(file)
    if None not in splits and TRAIN in splits:
        return {str(split): own for split, own in splits.items()}
    # The name of one document among many, such as "the-turing-test.txt", says nothing.
    held_out = [
        str(file.relative_to(root))
        for split, own in splits.items()
        for file in (own if split not in (None, TRAIN) else [])
        if is_named_as_records(file) or file.relative_to(root).parts[0].split(".")[0] in SPLIT_WORDS
    ]
    if held_out and len(splits) > 1:
        raise refuse(
            key,
            f"{path} has files that are named as held out, beside others: {listing(held_out, 4)}. "
            "Give patterns that tell them apart, to data.path, data.valid and data.test.",
        )
    return {TRAIN: files}
