"""All the tensors of a job, checked when it is opened and merged one at a time."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from trainer.checkpoint.format.tensors import dtype_name, to_array
from trainer.checkpoint.format.weights_file import WholeWeights
from trainer.checkpoint.inputs import KeyFile
from trainer.errors import refuse
from trainer.interchange.mindspore.ranks import folder
from trainer.interchange.mindspore.ranks.rank_file import (
    OWN_RANK,
    RankFile,
    RankTensor,
    open_rank_file,
)
from trainer.interchange.mindspore.ranks.slices import CopiesDiffer, MergeError, Slices, one_copy
from trainer.interchange.mindspore.ranks.strategy import Strategy, StrategyPath, read_strategy
from trainer.interchange.mindspore.training_state import ACCUMULATED, is_training_state
from trainer.wording import counted, excerpt, listing

_STEP_ENTRIES = ("global_step", "step_num", "epoch_num")


class MergedTensors(Mapping[str, torch.Tensor]):
    """Whole tensors by name. Each look-up reads and merges one, and nothing is kept."""

    def __init__(self, tensors: Mapping[str, RankTensor | Slices]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._tensors[name].load()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def whole_weights(self) -> WholeWeights:
        metas = {name: tensor.meta for name, tensor in self._tensors.items()}
        outline = {name: (dtype_name(m.dtype), m.shape, m.nbytes) for name, m in metas.items()}
        return WholeWeights(outline, {}, self.__getitem__)


@dataclass(frozen=True)
class Job:
    """The newest save in a folder of `rank_N/`."""

    tensors: MergedTensors
    strings: dict[str, str]
    description: str
    """Which files were read, and how, in words."""
    checked: str
    encrypted: bool


def open_job(path: Path, strategy_path: StrategyPath, key_file: KeyFile) -> Job:
    """Check that the ranks' files make up whole tensors of one step. Raises `InputError`."""
    chosen = folder.newest_checkpoints(path)
    if strategy_path.path is None:
        _refuse_need_of_strategy(path, chosen, strategy_path.setting)
        strategy = Strategy()
    else:
        strategy = read_strategy(Path(strategy_path.path))
        _refuse_further_ranks(path, chosen, strategy, strategy_path.setting)
    files = {rank: open_rank_file(file, key_file) for rank, file in chosen.items()}
    _check_bookkeeping(path, files)
    try:
        (tensors, is_gathered), strings = _settled_tensors(files, strategy), _strings(files)
    except CopiesDiffer as error:
        raise refuse(str(path), f"{error}\n{_why_copies_differ(strategy_path)}") from None
    except MergeError as error:
        raise refuse(str(path), str(error)) from None
    description = f"{counted(len(files), 'MindSpore rank')}, from {chosen[min(chosen)].name}"
    if strategy_path.path is None:
        description += "; with no strategy, each tensor is taken as whole"
    elif is_gathered:
        description += "; all hold the same tensors, which integrated_save leaves whole"
    checks = [*dict.fromkeys(file.checked for file in files.values()), "all copies agree"]
    encrypted = any(file.encrypted for file in files.values())
    return Job(MergedTensors(tensors), strings, description, "; ".join(checks), encrypted)


def is_optional(name: str, listed: Collection[str]) -> bool:
    """Whether a tensor of the strategy is no weight, so that `saved_network` leaves it out."""
    return is_training_state(name, listed) or name.startswith(ACCUMULATED)


def _refuse_need_of_strategy(path: Path, ranks: Collection[int], setting: str) -> None:
    if beside := folder.strategies_beside(path):
        reason = f"The ranks in {path} were saved under a strategy."
        raise refuse(setting, f"{reason} Name its file or folder: {setting}={next(iter(beside))}.")
    if absent := set(range(len(ranks))) - set(ranks):
        raise refuse(
            setting,
            f"{path} has no checkpoint of rank_{min(absent)}, and only the job's strategy can "
            f"show that the others hold everything. Give {setting}=FILE.",
        )


def _refuse_further_ranks(
    path: Path, ranks: Collection[int], strategy: Strategy, setting: str
) -> None:
    if max(ranks) >= (count := strategy.stages * strategy.ranks_per_stage):
        raise refuse(
            setting,
            f"It describes {counted(count, 'rank')}, but {path} has rank_{max(ranks)}. If the job "
            "has a pipeline, name a folder with a strategy file of each stage, or their union.",
        )


def _check_bookkeeping(path: Path, files: Mapping[int, RankFile]) -> None:
    """Refuse files whose own entries say that they are of another step or rank."""

    def numbers(name: str) -> dict[int, object]:
        found = {rank: file.tensors[name] for rank, file in files.items() if name in file.tensors}
        tensors = {rank: each.load() for rank, each in found.items()}
        return {rank: tensor.item() for rank, tensor in tensors.items() if tensor.numel() == 1}

    for name in _STEP_ENTRIES:
        folder.refuse_mixed_steps(path, {r: f"{name} {n}" for r, n in numbers(name).items()})
    for rank, writer in numbers(OWN_RANK).items():
        if writer != rank:
            reason = f"Its {OWN_RANK} says that rank {writer} saved it. Move it to that folder."
            raise refuse(str(files[rank].path), reason)


def _why_copies_differ(strategy: StrategyPath) -> str:
    if strategy.path is None:
        return (
            f"If they are slices, give the job's {strategy.setting}=FILE. If each rank has the "
            "whole model and its own batch statistics, name one rank's file."
        )
    return (
        f"The files may be of different saves, or {strategy.path} of another job. If replicas "
        "keep their own batch statistics, keep the folders of one replica only."
    )


def _strings(files: Mapping[int, RankFile]) -> dict[str, str]:
    found: dict[str, tuple[int, str]] = {}
    for rank, file in files.items():
        for name, text in file.strings.items():
            first, first_text = found.setdefault(name, (rank, text))
            if text != first_text:
                raise CopiesDiffer(name, first, rank)
    return {name: text for name, (_, text) in found.items()}


def _settled_tensors(
    files: Mapping[int, RankFile], strategy: Strategy
) -> tuple[dict[str, RankTensor | Slices], bool]:
    """Do as `_whole_tensors`, but drop a step's partial gradients if replicas have their own."""
    try:
        return _whole_tensors(files, strategy)
    except CopiesDiffer as error:
        if not error.name.startswith(ACCUMULATED):
            raise

    def settled(file: RankFile) -> RankFile:
        kept = {name: t for name, t in file.tensors.items() if not name.startswith(ACCUMULATED)}
        return replace(file, tensors=kept)

    return _whole_tensors({rank: settled(file) for rank, file in files.items()}, strategy)


def _whole_tensors(
    files: Mapping[int, RankFile], strategy: Strategy
) -> tuple[dict[str, RankTensor | Slices], bool]:
    """Check every tensor. Also returns whether those that the strategy cuts were saved whole."""
    holders: dict[str, dict[int, RankTensor]] = {}
    for rank, file in files.items():
        for name, tensor in file.tensors.items():
            holders.setdefault(name, {})[rank] = tensor
    holders.pop(OWN_RANK, None)
    stages = [
        each for name, by_rank in holders.items() for each in _by_stage(name, by_rank, strategy)
    ]
    _refuse_absent(holders, strategy, _may_have_lost_tensors(files, stages, strategy))
    is_gathered = _is_gathered([each for each in stages if each.layout.slices > 1])
    tensors: dict[str, RankTensor | Slices] = {
        name: one_copy(name, by_rank)
        for name, by_rank in holders.items()
        if name not in strategy.layouts
    }
    first_ranks: dict[str, int] = {}
    for slices in stages:
        name, whole = slices.name, _checked(slices, is_gathered)
        first_rank = first_ranks.setdefault(name, min(slices.by_rank))
        if (first := tensors.setdefault(name, whole)) is not whole and not _same(first, whole):
            raise CopiesDiffer(name, first_rank, min(slices.by_rank))
    return {name: tensors[name] for name in holders}, is_gathered


def _may_have_lost_tensors(
    ranks: Collection[int], stages: list[Slices], strategy: Strategy
) -> bool:
    """Whether a rank is absent from a save under `remove_redundancy`, which has no copies."""
    if len(ranks) >= strategy.stages * strategy.ranks_per_stage:
        return False
    present = Counter(rank // strategy.ranks_per_stage for rank in ranks)
    return any(len(each.by_rank) < present[each.stage] for each in stages)


def _refuse_absent(saved: Collection[str], strategy: Strategy, needs_all: bool) -> None:
    kinds = {name.partition(".")[0] for name in saved}

    def may_be_absent(name: str) -> bool:
        # The optimizer's entries may be left out, but only all those of one kind.
        is_left_out = is_optional(name, strategy.layouts) and name.partition(".")[0] not in kinds
        return is_left_out and not needs_all

    if absent := [name for name in strategy.layouts if not (name in saved or may_be_absent(name))]:
        raise MergeError(
            f"Every slice is missing of {listing(absent)}, which the strategy lists. A rank's "
            "folder may be lost, or the strategy may be of another job."
        )


def _by_stage(name: str, by_rank: Mapping[int, RankTensor], strategy: Strategy) -> Iterator[Slices]:
    """Group the slices of a listed tensor. A stage that does not list it has not trained it."""
    for stage, layout in strategy.layouts.get(name, {}).items():
        own = {rank: each for rank, each in by_rank.items() if rank // layout.ranks == stage}
        if not own:
            ranks = folder.ranks_in_words(
                [*range(stage * layout.ranks, (stage + 1) * layout.ranks)]
            )
            raise MergeError(f"{excerpt(name)} is missing from pipeline stage {stage}: {ranks}.")
        yield Slices(name, stage, layout, own)


def _is_gathered(cut: list[Slices]) -> bool:
    """Whether `integrated_save` stored whole tensors, where the strategy gives no sizes to tell.

    Slices that differ show that it did not. Alike ones may be zeros or ones, so they show that it
    did only if they are varied.
    """
    unsized = [each for each in cut if each.layout.shape is None and not each.layout.rows]
    alike = [each for each in unsized if each.is_alike()]
    doubtful = [each for each in alike if each.is_varied()]
    if alike and len(alike) == len(cut):
        if doubtful:
            return True
        doubtful = alike
    # An option of optimizer sharding gathers its pieces, and leaves the other cuts.
    doubtful = doubtful or [e for e in unsized if e.has_alike_pieces() and e.is_varied()]
    if doubtful:
        raise MergeError(
            f"Ranks that should hold different slices of {listing([e.name for e in doubtful])} "
            "hold the same bytes. These may be slices, or tensors that integrated_save gathered. "
            "Only a strategy in JSON has the shapes that tell."
        )
    return False


def _checked(slices: Slices, is_gathered: bool) -> RankTensor | Slices:
    name, layout = slices.name, slices.layout
    has_whole_shape = all(each.meta.shape == layout.shape for each in slices.by_rank.values())
    if layout.slices > 1 and not (is_gathered or has_whole_shape):
        slices.check()
        return slices
    whole = one_copy(name, slices.by_rank)
    if layout.shape and not has_whole_shape and whole.meta.shape:
        raise MergeError(
            f"{excerpt(name)} has the shape {list(whole.meta.shape)}, but the strategy gives it "
            f"{list(layout.shape)}."
        )
    return whole


def _same(one: RankTensor | Slices, other: RankTensor | Slices) -> bool:
    return one.meta == other.meta and to_array(one.load()).data == to_array(other.load()).data
