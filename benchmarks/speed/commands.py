"""The sections that measure seconds from command to result."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from statistics import median

from benchmarks.speed.contender import ROOT, BenchmarkError
from benchmarks.speed.pacing import PACING
from benchmarks.speed.stage import Stage
from benchmarks.workloads import Workload, events

SWEPT_RATES = [f"{number}e-3" for number in range(1, 13)]
_ACCURACY_TOLERANCE = 0.03


def start_up(stage: Stage, workload: Workload, against: Path | None = None) -> dict:
    """Time a short compiled run here, and under the checkout `against` if there is one."""
    found = _cold_and_warm(stage, workload, ROOT)
    if against:
        other = _cold_and_warm(stage, workload, against.resolve())
        ours, theirs = (times["cold"][0] - median(times["warm"]) for times in (found, other))
        found["compiling"] = ours / theirs
    return found


def _cold_and_warm(stage: Stage, workload: Workload, checkout: Path) -> dict:
    """A short compiled run: once with empty caches, and then in each round with what that left."""
    steps, environment = PACING[workload.name].check_step, stage.cold_environment()
    environment["PYTHONPATH"] = str(checkout)
    arguments = [*workload.definition(stage.folder), f"steps={steps}", "sink.compile=true"]
    seconds = []
    for _ in range(1 + stage.rounds):
        run_dir = stage.new_folder()
        seconds.append(timed(stage.command(run_dir, *arguments), environment)[0])
        if failures := events(run_dir, "compile_failed"):
            raise BenchmarkError(f"{workload.name} was not compiled: {failures[0]['reason']}")
    # Later sections need not compile this again.
    if "TRAIN_CACHE" not in os.environ and Path(environment["TRAIN_CACHE"]).exists():
        cache = stage.environment["TRAIN_CACHE"]
        shutil.copytree(environment["TRAIN_CACHE"], cache, dirs_exist_ok=True)
    return {"steps": steps, "cold": seconds[:1], "warm": seconds[1:]}


def digits(stage: Stage) -> dict:
    """`train +experiment=digits` and a plain script, in turns, after one untimed run of each."""
    seconds = {"train": [], "script": []}
    for _ in range(1 + stage.rounds):
        ours, theirs = stage.new_folder(), stage.new_folder()
        script = [sys.executable, "-m", "benchmarks.speed.digits", stage.device, str(theirs)]
        commands = {"train": stage.command(ours, "+experiment=digits"), "script": script}
        for name, command in commands.items():
            seconds[name].append(timed(command, stage.environment)[0])
    summaries = [json.loads((folder / "summary.json").read_text()) for folder in (ours, theirs)]
    steps = [summary["steps"] for summary in summaries]
    accuracies = [summary["metrics"]["valid/accuracy"] for summary in summaries]
    if steps[0] != steps[1] or abs(accuracies[0] - accuracies[1]) > _ACCURACY_TOLERANCE:
        raise BenchmarkError(f"The script is unlike the recipe: {steps} steps, {accuracies}.")
    return {name: times[1:] for name, times in seconds.items()} | {"accuracies": accuracies}


def sweep(stage: Stage) -> dict:
    """Counts the libraries that a sweep leaves in an empty cache, and the processes that built."""
    environment, run_dir = stage.cold_environment(), stage.new_folder()
    calls = _watch_compiler(environment, stage.new_folder())
    rates = f"optimizer.lr={','.join(SWEPT_RATES)}"
    command = stage.command(run_dir, "-m", "+experiment=digits", rates, "sink.compile=true")
    seconds, _ = timed(command, environment)
    builders = {line.split()[0] for line in calls.read_text().splitlines() if " -o " in line}
    libraries = list(Path(environment["TRAIN_CACHE"]).rglob("*.so"))
    points = len(list(run_dir.glob("*/model.safetensors")))
    return {
        "points": points,
        "builds": len(builders),
        "libraries": len(libraries),
        "seconds": seconds,
    }


def _watch_compiler(environment: dict[str, str], folder: Path) -> Path:
    """Returns the file that will have a line for each call: the caller's id and the arguments."""
    compiler, wrapper, calls = environment.get("CXX", "g++"), folder / "g++", folder / "calls"
    calls.touch()
    noting = f'echo "$PPID $*" >> {shlex.quote(str(calls))}'
    wrapper.write_text(f'#!/bin/sh\n{noting}\nexec {shlex.quote(compiler)} "$@"\n')
    wrapper.chmod(0o755)
    environment["CXX"] = str(wrapper)
    return calls


def timed(command: list[str], environment: Mapping[str, str]) -> tuple[float, str]:
    """Run a command, and return its seconds and its output."""
    began = time.perf_counter()
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    if done.returncode:
        raise BenchmarkError(f"{shlex.join(command)} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - began, done.stdout
