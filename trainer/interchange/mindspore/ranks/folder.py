"""Finding the files of a job: each rank's checkpoints, and strategy files."""

import re
from collections.abc import Mapping
from pathlib import Path

from trainer.checkpoint.format.weights_file import is_safetensors
from trainer.errors import refuse
from trainer.wording import first_few, listing

RANK = re.compile(r"rank_([0-9]{1,9})")
_SAVED_AT = re.compile(r"(.*)-([0-9]+)_([0-9]+)(_breakpoint)?")
_SUFFIXES = (".ckpt", ".safetensors")
_STRATEGY_START = b"\x08"
_STRATEGY_KEY = b'"parallel_layout_item"'
_HEAD_BYTES, _JSON_HEAD_BYTES = 16, 2**26
_MOST_NAMED = 8

Position = tuple[int, int]
"""An epoch, and a step within it."""


def rank_folders(job: Path) -> dict[int, Path]:
    """Find the folders `rank_N`, in the order of their numbers."""
    folders: dict[int, Path] = {}
    for folder in sorted(job.iterdir()):
        if (match := RANK.fullmatch(folder.name)) and folder.is_dir():
            first = folders.setdefault(int(match[1]), folder)
            if first != folder:
                raise refuse(str(job), f"{first.name} and {folder.name} name the same rank.")
    return dict(sorted(folders.items()))


def checkpoints_in(folder: Path) -> list[Path]:
    """List a rank's checkpoints. They go by their endings, so that a damaged one is not missed."""
    return [file for file in _files(folder) if file.suffix in _SUFFIXES and not is_strategy(file)]


def position_of(file: Path) -> Position | None:
    """Read the epoch and step from a name such as `net-3_20.ckpt`."""
    match = _SAVED_AT.fullmatch(file.stem)
    return (int(match[2]), int(match[3])) if match else None


def newest_checkpoints(job: Path) -> dict[int, Path]:
    """Choose the newest checkpoint of each rank that has one. All must be named for one step."""
    chosen = {
        rank: _newest(folder, files)
        for rank, folder in rank_folders(job).items()
        if (files := checkpoints_in(folder))
    }
    if not chosen:
        raise refuse(str(job), "None of its rank_N folders holds a .ckpt or .safetensors file.")
    positions = {rank: at for rank, file in chosen.items() if (at := position_of(file))}
    refuse_mixed_steps(
        job, {rank: f"epoch {epoch}, step {step}" for rank, (epoch, step) in positions.items()}
    )
    return chosen


def refuse_mixed_steps(job: Path, steps: Mapping[int, str]) -> None:
    """Refuse ranks that do not all have the same step, which is given in words."""
    ranks: dict[str, list[int]] = {}
    for rank, step in steps.items():
        ranks.setdefault(step, []).append(rank)
    if len(ranks) > 1:
        groups = [f"{step} in {ranks_in_words(ranks[step])}" for step in list(ranks)[:_MOST_NAMED]]
        raise refuse(
            str(job),
            f"The ranks' files are of different steps: {'; '.join(groups)}.\n"
            "Each rank's newest file is read. Move away those that the other ranks did not save.",
        )


def ranks_in_words(ranks: list[int]) -> str:
    return first_few(ranks, _MOST_NAMED, "rank_{}".format)


def is_strategy(file: Path) -> bool:
    """Whether a file's content is that of a strategy file."""
    is_json = file.suffix == ".json"
    with file.open("rb") as stream:
        head = stream.read(_JSON_HEAD_BYTES if is_json else _HEAD_BYTES)
    if is_json:
        return _STRATEGY_KEY in head
    # The length of a safetensors header may begin with the same byte.
    return head.startswith(_STRATEGY_START) and not is_safetensors(head)


def strategy_files(folder: Path) -> list[Path]:
    """List the strategy files in a folder and in its `rank_N`."""
    return [
        file
        for place in (folder, *rank_folders(folder).values())
        for file in _files(place)
        if is_strategy(file)
    ]


def strategies_beside(job: Path) -> dict[Path, list[Path]]:
    """Find strategy files that lie with the ranks, by the path that would name them."""
    named = [each for each in job.iterdir() if "strateg" in each.name.lower() and each.is_dir()]
    found = {folder: strategy_files(folder) for folder in (job, *sorted(named))}
    return {files[0] if len(files) == 1 else at: files for at, files in found.items() if files}


def _files(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.iterdir()) if file.is_file() and file.name[0] != "."]


def _newest(folder: Path, files: list[Path]) -> Path:
    if len(files) == 1:
        return files[0]
    # A job that is started again takes another prefix, and may count from 1 again.
    prefixes = {match and match[1] for match in (_SAVED_AT.fullmatch(f.stem) for f in files)}
    by_position = {at: file for file in files if (at := position_of(file))}
    newest = max(by_position, default=None)
    if newest and len(prefixes) == 1 and [*map(position_of, files)].count(newest) == 1:
        return by_position[newest]
    raise refuse(
        str(folder),
        "The names of its checkpoints do not show which is the newest: "
        f"{listing([file.name for file in files])}. Keep one for each rank.",
    )
