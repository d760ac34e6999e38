"""`mode=check`: build the run, try one batch, and print the plan. No run is created."""

from pathlib import Path

from trainer.build.assembly import Assembly
from trainer.build.plan import Plan
from trainer.callbacks.screen import Screen
from trainer.engine.sink import BadStepError
from trainer.errors import EXIT_DONE, RunError, refuse
from trainer.export.destination import check_destination
from trainer.launch import cluster
from trainer.launch.config.library import SUFFIXES
from trainer.launch.describe import plan_lines
from trainer.launch.preparation import prepare_run
from trainer.launch.request import Request
from trainer.runtime.device import occupy
from trainer.runtime.group import Group
from trainer.runtime.pulse import Pulse


def check(request: Request) -> int:
    if output := request.spec.output:
        _check_output(Path(output))
    preparation, screen = prepare_run(request), Screen()
    cluster.read_token(preparation.plan.spec.parallel)
    screen.say("\n".join(plan_lines(preparation)))
    screen.say(f"One batch ran, with a loss of {_try_one_batch(preparation.plan):.4g}.")
    if output:
        request.write_recipe(output)
        screen.say(f"Wrote the recipe {output}.")
    return EXIT_DONE


def _check_output(output: Path) -> None:
    if output.suffix.lower() not in SUFFIXES:
        raise refuse("output", "mode=check writes a recipe, so the name must end in .yaml.")
    check_destination(output, {})


def _try_one_batch(plan: Plan) -> float:
    sink = Assembly(plan, occupy(plan.spec.device, slot=0, threads=1), Pulse()).sink(ranks=1)
    sink.follow(Group(), plan.timeline, schedule=lambda step: 1.0)
    trip = sink.run(range(1, 2), skipped=0, wish=lambda: False)
    if isinstance(trip.error, BadStepError):
        raise RunError("The first batch has a non-finite loss or gradient.")
    if trip.error:
        raise RunError(f"The first batch failed: {trip.error}")
    ((total, count),) = trip.losses
    return total / count
