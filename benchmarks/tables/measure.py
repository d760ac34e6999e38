"""Runs one contender on one split, in a process of its own."""

import json
import resource
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.tables.catalog import Table

OURS = "train"


class Score(NamedTuple):
    loss: float
    """The test set's RMSE or log loss."""
    seconds: float
    """CPU time of the whole command, with its imports and all its processes and threads."""


def measure(
    contender: str, table: Table, files: tuple[Path, Path], overrides: Sequence[str] = ()
) -> Score:
    train, test = files
    if contender != OURS:
        told = ["--categories", *table.categories, "--texts", *table.texts]
        told += ["--regression"] * table.regression
        peer = Path(__file__).with_name("peers.py")
        printed, seconds = _run(str(peer), contender, str(train), str(test), table.label, *told)
        return Score(float(printed), seconds)
    run = train.with_name("run")
    keys = [f"run_dir={run}", f"data.path={train}", f"data.test={test}"]
    _, seconds = _run("-m", "trainer", *keys, f"data.label={table.label}", *table.keys, *overrides)
    metrics = json.loads((run / "summary.json").read_text())["metrics"]
    return Score(metrics["test/rmse" if table.regression else "test/loss"], seconds)


def _run(*arguments: str) -> tuple[str, float]:
    before = _children_seconds()
    command = [sys.executable, "-P", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout, _children_seconds() - before


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
