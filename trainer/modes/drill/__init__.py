"""`mode=drill`: train briefly, clean and then under each kind of fault, and compare the results."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.builder.plan import Plan
from trainer.config.request import Request
from trainer.console.screen import Screen
from trainer.errors import EXIT_DONE, EXIT_SIGNAL_BASE, RunError
from trainer.launch.describe import opening_lines
from trainer.launch.preparation import prepare_run
from trainer.modes.drill import findings, script
from trainer.modes.drill.trial import StoppedError, run_trial
from trainer.process.signals import Signals
from trainer.supervisor import cluster


def drill(request: Request) -> int:
    if cluster.is_surplus_task():
        return EXIT_DONE
    screen = Screen()
    # The `auto` keys are settled for the full run, and only then is it cut short.
    preparation = prepare_run(request.settle({"checkpoint.mirror": None}))
    screen.say("\n".join(opening_lines(preparation)))
    for key in script.left_out(request.spec, preparation.plan.spec):
        screen.say(f"note: The drill leaves out {key}.")
    try:
        with Signals() as signals, _scratch() as scratch:
            return _record_operators(script.shortened(preparation.plan), scratch, signals, screen)
    except StoppedError as stop:
        screen.say("The drill was stopped.")
        return EXIT_SIGNAL_BASE + stop.signal


def _record_operators(plan: Plan, scratch: Path, signals: Signals, screen: Screen) -> int:
    clean = run_trial(plan, scratch, signals)
    if clean.failure:
        raise RunError(f"The run fails with no fault injected.\n{clean.failure}")
    if failed := clean.first("compile_failed"):
        screen.say(failed["message"])
        plan = script.changed(plan, {"sink.compile": False})

    scenes = script.scenes(plan, clean)
    screen.say(findings.heading(plan, clean, scenes))
    found = []
    for scene in scenes:
        trial = None if scene.obstacle else run_trial(scene.plan, scratch, signals)
        found.append(findings.judge(scene, trial, clean))
        screen.say(found[-1].row())

    remarks = [f"{finding.kind}: {finding.remark}" for finding in found if finding.remark]
    screen.say("\n".join(["", *remarks]))
    if failures := [finding.kind for finding in found if finding.failed]:
        raise RunError(f"The drill failed for: {', '.join(failures)}.")
    tried = sum(not scene.obstacle for scene in scenes)
    screen.say(f"{tried} of {len(scenes)} faults were tried, and none changed a bit of the result.")
    return EXIT_DONE


@contextmanager
def _scratch() -> Iterator[Path]:
    """A directory that also takes the temporary files of workers, who get no chance to tidy up."""
    variable, default = os.environ.get("TMPDIR"), tempfile.tempdir
    with tempfile.TemporaryDirectory(prefix="train-drill-") as scratch:
        os.environ["TMPDIR"] = tempfile.tempdir = scratch
        try:
            yield Path(scratch)
        finally:
            tempfile.tempdir = default
            if variable is None:
                del os.environ["TMPDIR"]
            else:
                os.environ["TMPDIR"] = variable
