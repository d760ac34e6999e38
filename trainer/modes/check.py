"""`mode=check`: build the run, try one batch, and print the plan. No run is created."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from trainer.builder.assembly import ReplicatedAssembly
from trainer.builder.layout_report import LayoutReport
from trainer.config.library import SUFFIXES
from trainer.config.output import check_output
from trainer.config.request import Request
from trainer.console.screen import Screen
from trainer.distributed.group import Group
from trainer.engine.compile import CompileError
from trainer.engine.sink import BadStepError
from trainer.errors import EXIT_DONE, RunError, refuse
from trainer.export.destination import creating
from trainer.launch.describe import plan_lines
from trainer.launch.finished import refuse_unused_changes
from trainer.launch.preparation import prepare_run
from trainer.layout.placement import Placement
from trainer.models import lacks_local_weights
from trainer.parallel.footprint import ON_HOST, Bytes
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.device import set_up_device
from trainer.supervisor import cluster
from trainer.wording import counted, first_few, printable

_JSON = ".json"
_NUMBERED = re.compile(r"((?:.*?\.)??)(0|[1-9][0-9]{0,8})(\..+)")
_GROUPS_SHOWN = 2
_RANKS_SHOWN = 4
_WITHOUT_WEIGHTS = (
    "The weights of model.name are not on this machine, so only its config was read. Training "
    "needs them, or model.pretrained=false."
)
_UNITS = ("bytes", "kB", "MB", "GB", "TB")


def check(request: Request) -> int:
    if output := request.spec.output:
        _check_output(Path(output), request)
    preparation, screen = prepare_run(request), Screen()
    refuse_unused_changes(preparation)
    plan, parallel = preparation.plan, preparation.plan.spec.parallel
    # A layout is planned far from its hosts, whose address a scheduler may choose.
    if plan.partition is None or parallel.rendezvous:
        cluster.read_token(parallel)
    as_json = Path(output or "").suffix.lower() == _JSON
    if as_json and plan.spec.optimizer.type == "custom":
        raise refuse("output", "The state of a third-party optimizer has no known layout.")
    only_shapes = bool(plan.partition) or next(plan.model.parameters()).is_meta
    report = LayoutReport.of(plan) if only_shapes or as_json else None
    screen.say("\n".join(plan_lines(preparation, _layout_entries(report) if report else {})))
    if only_shapes:
        screen.say("A forward pass was traced for its shapes. No worker started, so no batch ran.")
        if preparation.progress is None and lacks_local_weights(plan.spec.model):
            screen.say(_WITHOUT_WEIGHTS)
        if request.spec.sink.compile is True and plan.spec.sink.compile:
            screen.say("The model is too large to build here, so its step was not compiled.")
    else:
        # Not under `auto`, as a check should be quick.
        compiles = request.spec.sink.compile is True
        # A library is built for the workers' number of threads.
        device = set_up_device(plan.spec.device, 0, int(plan.spec.threads) if compiles else 1)
        assembly = ReplicatedAssembly(plan, device, Heartbeat())
        screen.say(f"One batch ran, with a loss of {_try_one_batch(assembly):.4g}.")
        if compiles:
            screen.say(_fill_compile_cache(assembly))
    if output and report and as_json:
        with creating(Path(output)) as file:
            file.write(f"{json.dumps(report.as_json())}\n".encode())
        screen.say(f"Wrote the layout {output}.")
    elif output:
        request.write_recipe(output)
        screen.say(f"Wrote the recipe {output}.")
    return EXIT_DONE


def _check_output(output: Path, request: Request) -> None:
    if output.suffix.lower() not in (*SUFFIXES, _JSON):
        reason = "mode=check writes a recipe, so the name must end in .yaml; or in .json, a layout."
        raise refuse("output", reason)
    check_output(request, output)


def _fill_compile_cache(assembly: ReplicatedAssembly) -> str:
    """Compile the step as a worker would, and say how that went."""
    try:
        assembly.sink(assembly.plan.ranks).compile()
    except CompileError as error:
        return f"The step cannot be compiled, so training would run eagerly: {error}"
    return "The step is compiled, and training will find it in the cache."


def _try_one_batch(assembly: ReplicatedAssembly) -> float:
    sink, timeline = assembly.sink(ranks=1), assembly.timeline
    sink.follow(Group(), timeline, schedule=lambda step: 1.0)
    first = timeline.origin_step + 1
    sink_result = sink.run(range(first, first + 1), skipped=0, wants_to_end=lambda: False)
    if isinstance(sink_result.error, BadStepError):
        raise RunError("The first batch has a non-finite loss or gradient.")
    if sink_result.error:
        raise RunError(f"The first batch failed: {sink_result.error}")
    ((total, count, *_),) = sink_result.losses
    return total / (count or 1)


def _layout_entries(report: LayoutReport) -> dict[str, str]:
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
        for name, placement in _folded(report.placements if report.mesh.size > 1 else {})
    ]
    firsts = enumerate(report.first_layers)
    return {
        "tensors": "\n".join(tensors),
        "stages": ", ".join(f"{stage} from {printable(name)}" for stage, name in firsts),
        "memory": "\n".join(_memory(report)),
    }


def _folded(placements: Mapping[str, Placement]) -> Iterator[tuple[str, Placement]]:
    """Give numbered layers that are placed alike one name: `blocks.{0 to 7}.weight`."""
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
    """Describe the memory of each stage's first rank, which has its largest slices."""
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
