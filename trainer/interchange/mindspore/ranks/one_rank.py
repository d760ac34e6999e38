"""Refusing one rank's file where its folder shows that it is a part. The file itself cannot."""

import os
from collections.abc import Iterator
from pathlib import Path

from trainer.checkpoint.inputs import KeyFile
from trainer.errors import InputError, refuse
from trainer.interchange.mindspore.ranks import folder
from trainer.interchange.mindspore.ranks.job import is_optional
from trainer.interchange.mindspore.ranks.rank_file import OWN_RANK, RankFile, open_rank_file
from trainer.interchange.mindspore.ranks.strategy import read_layouts
from trainer.wording import excerpt

# Replicas of a whole model each keep their own.
_BATCH_STATISTICS = ("moving_mean", "moving_variance")


def refuse_a_part(path: Path, key_file: KeyFile, strategy_setting: str) -> None:
    """Refuse a file in a `rank_N` unless the other ranks and strategy files show it as whole."""
    # A link may be what lies in the folder, or may lead to it.
    for file in dict.fromkeys((Path(os.path.abspath(path)), path.resolve())):  # noqa: PTH100
        match = folder.RANK.fullmatch(file.parent.name)
        if match and (sign := next(_signs(file, int(match[1]), key_file), None)):
            raise refuse(
                str(path),
                f"It is one rank's file of a parallel job, and {sign}.\n"
                f"To merge the ranks, name the folder {file.parent.parent}, with "
                f"{strategy_setting}=FILE. To take this file as it is, copy it elsewhere.",
            )


def _signs(path: Path, rank: int, key_file: KeyFile) -> Iterator[str]:
    """Yield clauses that say why the file is not known to be whole."""
    job, own = path.parent.parent, open_rank_file(path, key_file)
    alike = [rank]
    for other, place in folder.rank_folders(job).items():
        if other == rank or not (files := folder.checkpoints_in(place)):
            continue
        named = [file for file in files if file.name == path.name]
        peers = named or [f for f in files if folder.position_of(f) == folder.position_of(path)]
        if not peers:
            yield f"{place.name} has no file of its step to show that it is whole"
        elif sign := _against(own, peers[0], key_file):
            yield sign
        else:
            alike.append(other)
    for files in folder.strategies_beside(job).values():
        for file in files:
            if name := _first_part(own, alike, file):
                yield f"it is a part: by {file.name}, it lacks some of {excerpt(name)}"


def _against(own: RankFile, peer: Path, key_file: KeyFile) -> str | None:
    """Say what keeps another rank's file from showing this one as whole."""
    place = peer.parent.name
    try:
        other = open_rank_file(peer, key_file)
    except InputError:
        return f"{place}/{peer.name} cannot be read to show that it is whole"
    for name in own.tensors | other.tensors:
        if name not in own.tensors or name not in other.tensors:
            return f"it is a part: only one of it and {place} has {excerpt(name)}"
        may_differ = name == OWN_RANK or name.endswith(_BATCH_STATISTICS)
        if not (may_differ or own.tensors[name].equals(other.tensors[name])):
            return f"it is a part: {place} has another {excerpt(name)}"
    return None


def _first_part(own: RankFile, alike: list[int], strategy: Path) -> str | None:
    """Find a tensor that the strategy shows to be elsewhere, or cut and not gathered."""
    layouts = read_layouts(strategy)
    listed = {name for name, _, _ in layouts}
    for name, _, layout in layouts:
        if name not in own.tensors:
            is_whole = is_optional(name, listed)
        elif layout.slices == 1:
            is_whole = True
        elif layout.shape is not None:
            is_whole = own.tensors[name].meta.shape == layout.shape
        else:
            # Ranks of different slices have the same file only under `integrated_save`.
            is_whole = len({layout.place_of(rank) for rank in alike}) == layout.slices
        if not is_whole:
            return name
    return None
