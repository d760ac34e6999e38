"""A layout in words."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise

from trainer.builder.layout_report import LayoutReport
from trainer.layout.placement import Placement
from trainer.parallel.footprint import ON_HOST, Bytes
from trainer.wording import counted, first_few, printable

_NUMBERED = re.compile(r"((?:.*?\.)??)(0|[1-9][0-9]{0,8})(\..+)")
_GROUPS_SHOWN = 2
_RANKS_SHOWN = 4
_UNITS = ("bytes", "kB", "MB", "GB", "TB")


def layout_entries(report: LayoutReport) -> dict[str, str]:
    @cache
    def where(placement: Placement) -> str:
        cuts = [f"dim {cut.dim} by {cut.axis}" for cut in placement.cuts] or ["whole"]
        if stages := placement.stages:
            cuts.insert(0, f"stage {' and '.join(map(str, stages))}")
        groups = list(placement.holders(report.mesh).values())
        shown = _GROUPS_SHOWN if len(groups) > 2 * _GROUPS_SHOWN else len(groups)
        holders = first_few(groups, shown, lambda ranks: f"[{_ranks(ranks)}]")
        return f"{', '.join(cuts)}; {counted(len(groups), 'slice')} on ranks {holders}"

    tensors = [
        f"{printable(name)} {list(placement.shape)}: {where(placement)}"
        for name, placement in _folded(report.placements)
    ]
    firsts = enumerate(report.first_layers)
    return {
        "tensors": "\n".join(tensors),
        "stages": ", ".join(f"{stage} from {printable(name)}" for stage, name in firsts),
        "memory": "\n".join(_memory(report)),
    }


def _folded(placements: Mapping[str, Placement]) -> Iterator[tuple[str, Placement]]:
    """Tensors of numbered layers that are placed alike get one name: `blocks.{0 to 7}.weight`."""
    alike: dict[tuple[str, str, Placement], list[int]] = defaultdict(list)
    for name, placement in placements.items():
        if found := _NUMBERED.fullmatch(name):
            alike[found[1], found[3], placement].append(int(found[2]))
        else:
            alike[name, "", placement] = []
    for (before, after, placement), numbers in alike.items():
        if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[0] + len(numbers))):
            yield f"{before}{{{numbers[0]} to {numbers[-1]}}}{after}", placement
        else:
            names = [f"{before}{number}{after}" for number in numbers] or [before]
            yield from ((name, placement) for name in names)


def _memory(report: LayoutReport) -> list[str]:
    """For the first rank of each stage, which has its largest slices."""
    mesh, lines = report.mesh, ["estimated for each rank, above the interpreter's own"]
    per_stage = mesh.size // mesh.pipeline
    for first in range(0, mesh.size, per_stage):
        train, predict = report.memory[first].train, report.memory[first].predict
        host = _size(sum(train[name] for name in ON_HOST))
        lines += [
            f"rank{'s' * (per_stage > 1)} {_ranks(range(first, first + per_stage))}",
            f"  to train: {_parts(train)}; with a GPU, {host} of it stays on the host",
            f"  to predict: {_parts(predict)}",
        ]
    return lines


def _parts(parts: Bytes) -> str:
    named = ", ".join(f"{name} {_size(size)}" for name, size in parts.items() if size)
    return f"{_size(sum(parts.values()))} ({named})"


def _ranks(ranks: Sequence[int]) -> str:
    if len(ranks) > 2 and len(steps := {b - a for a, b in pairwise(ranks)}) == 1:
        return f"{ranks[0]} to {ranks[-1]}" + ("" if steps == {1} else f" in steps of {min(steps)}")
    return first_few(ranks, _RANKS_SHOWN)


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, len(_UNITS) - 1)
    return f"{count / 1000**power:.{int(power > 0)}f} {_UNITS[power]}"
