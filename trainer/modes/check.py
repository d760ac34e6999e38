"""`mode=check`: build the run, try one batch, and print the plan. No run is created."""

import json
from pathlib import Path

from trainer.builder.assembly import ReplicatedAssembly
from trainer.builder.layout_report import LayoutReport
from trainer.builder.plan import Plan
from trainer.config.library import SUFFIXES
from trainer.config.request import Request
from trainer.console.screen import Screen
from trainer.distributed.group import Group
from trainer.engine.sink import BadStepError
from trainer.errors import EXIT_DONE, RunError, refuse
from trainer.export.destination import creating
from trainer.launch.describe import plan_lines
from trainer.launch.finished import refuse_unused_changes
from trainer.launch.layout_lines import layout_entries
from trainer.launch.output import check_output
from trainer.launch.preparation import prepare_run
from trainer.process.heartbeat import Heartbeat
from trainer.runtime.device import occupy
from trainer.supervisor import cluster

_JSON = ".json"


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
    report = LayoutReport.of(plan) if plan.partition or as_json else None
    screen.say("\n".join(plan_lines(preparation, layout_entries(report) if report else {})))
    if plan.partition:
        screen.say("A forward pass was traced for its shapes. No worker started, so no batch ran.")
    else:
        screen.say(f"One batch ran, with a loss of {_try_one_batch(plan):.4g}.")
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


def _try_one_batch(plan: Plan) -> float:
    sink = ReplicatedAssembly(plan, occupy(plan.spec.device, slot=0, threads=1), Heartbeat()).sink(
        ranks=1
    )
    sink.follow(Group(), plan.timeline, schedule=lambda step: 1.0)
    sink_result = sink.run(range(1, 2), skipped=0, wants_to_end=lambda: False)
    if isinstance(sink_result.error, BadStepError):
        raise RunError("The first batch has a non-finite loss or gradient.")
    if sink_result.error:
        raise RunError(f"The first batch failed: {sink_result.error}")
    ((total, count, *_),) = sink_result.losses
    return total / (count or 1)
