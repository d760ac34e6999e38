"""Runs, made once."""

import csv
import math

import pytest

from tests.launcher import fit
from tests.report.pages import SPIKES, made_up
from tests.support import SMALL
from trainer.report import write_report
from trainer.rundir.paths import RunDir

QUICK = ("sink.compile=false", "threads=1", "steps=30")


@pytest.fixture(scope="session")
def classified(tmp_path_factory):
    """It recovers from a fault, and one of its classes is named `<script>`."""
    home = tmp_path_factory.mktemp("classified")
    with (home / "tags.csv").open("w", newline="") as file:
        rows = [[n % 3 + n / 100, n % 7, ("<script>", "b", "c")[n % 3]] for n in range(60)]
        csv.writer(file).writerows([["x", "y", "tag"], *rows])
    # The save of step 10 must be done by then.
    fault = ("fault_tolerance.inject=[{kind:kill,step:15}]", "checkpoint.background=none")
    data = ("data.path=tags.csv", "data.label=tag", "model=mlp", "checkpoint.every=10")
    observers = ("callbacks.landscape.size=3", "callbacks.flops.peak=1e9")
    assert "run/report.html" in fit(home / "run", *data, *QUICK, *observers, *fault)
    return RunDir(home / "run")


@pytest.fixture(scope="session")
def swept(tmp_path_factory):
    """A sweep of a regression, in which the largest learning rate fails."""
    directory = tmp_path_factory.mktemp("swept") / "sweep"
    grid = ("optimizer.lr=1e-4,1e30,1e-2", "seed=0,1", "objective.metric=valid/r2")
    fixed = [word for word in SMALL if not word.startswith("optimizer.lr")]
    words = (*fixed, *QUICK, "task=regression", "fault_tolerance=fail_fast")
    printed = fit(directory, "-m", *words, *grid, status=1)
    assert "sweep/report.html" in printed
    return RunDir(directory), printed


@pytest.fixture(scope="session")
def marathon(tmp_path_factory):
    """A made-up run of a million logged steps and 5,000 faults, with its report."""
    events = [
        {"time": n, "event": kind, "step": 200 * n, "message": "It happened. " * 30}
        for n in range(5000)
        for kind in ("checkpoint_saved", "fault", "recovered")
    ]
    summary = {"status": "finished", "steps": 10**6}
    run = made_up(tmp_path_factory.mktemp("marathon"), events=events, summary=summary)
    noise = [f"{5 + math.sin(n) / 2:.3f}" for n in range(1009)]
    with run.metrics.open("w") as file:
        file.writelines(
            f'{{"step": {n}, "train/loss": {SPIKES.get(n, noise[n % 1009])}}}\n'
            for n in range(1, 10**6 + 1)
        )
    write_report(run)
    return run
