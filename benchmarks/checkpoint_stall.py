"""How long a save holds up training, and how much memory it takes.

    python benchmarks/checkpoint_stall.py [--megabytes 400] [--rounds 5] [--directory DIR]

Exits 1 if a background save stalls for more than 1.5 plain copies or grows memory by more than
1.2 states. Each method runs in a process of its own, on one thread, twice: once timed, and once
with its memory sampled, since sampling slows it.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed.checkpoint as dcp

from trainer.checkpoint.saver import Saver
from trainer.checkpoint.store import CheckpointStore
from trainer.rundir.paths import RunDir
from trainer.schema.checkpoint import CheckpointSpec
from trainer.state import Snapshot

MAX_STALL, MAX_GROWTH = 1.5, 1.2
BACKGROUND: dict[str, dict[str, Any]] = {
    "train, thread": {"background": "thread"},
    "train, process": {"background": "process"},
    "train, thread, encrypted": {"background": "thread", "key_file": "key"},
}
OURS = BACKGROUND | {"train, none": {"background": "none"}}
METHODS = [*OURS, "torch.save", "dcp.async_save"]

Tensors = dict[str, torch.Tensor]
Method = tuple[Callable[[int], object], Callable[[], object]]
"""Start saving a step; wait until it is written."""


def make_state(megabytes: int) -> tuple[torch.Tensor, Tensors]:
    """Weights and two optimizer slots, in tensors of 4 MB that are views into one buffer."""
    flat = torch.rand(megabytes // 4, 1000, 1000)
    groups = ["model/", "optimizer/exp_avg/", "optimizer/exp_avg_sq/"]
    return flat, {f"{groups[i % 3]}layer{i // 3}": view for i, view in enumerate(flat)}


def make_method(name: str, tensors: Tensors, directory: Path) -> Method:
    if name == "torch.save":
        return lambda step: torch.save(tensors, directory / "state.pt"), lambda: None
    if name == "dcp.async_save":
        warnings.simplefilter("ignore")
        futures: list[Future[Any]] = []
        target = directory / "dcp"
        return (
            lambda step: futures.append(
                dcp.async_save(tensors, checkpoint_id=target, no_dist=True)
            ),
            lambda: (futures.pop().result(), shutil.rmtree(target)),
        )

    def emit(event: str, /, **fields: Any) -> None:
        if event != "checkpoint_saved":
            raise SystemExit(f"{event}: {fields}")

    (directory / "key").write_text("5e" * 32)
    saver = Saver(CheckpointStore(RunDir(directory), CheckpointSpec(keep=1, **OURS[name]), emit))
    # As a run does when it starts.
    saver.reserve(Snapshot(0, tensors, {}))
    saver.wait()
    return lambda step: saver.save(Snapshot(step, tensors, {"step": step})), saver.wait


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def measure(name: str, megabytes: int, rounds: int) -> None:
    """In the child: each round is a plain copy into memory that is already mapped, then a save."""
    torch.set_num_threads(1)
    flat, tensors = make_state(megabytes)
    target = flat.clone()
    print("ready", flush=True)
    sys.stdin.readline()
    start, wait = make_method(name, tensors, Path.cwd())
    times = []
    for step in range(rounds):
        flat.add_(1)
        times.append((seconds(target.copy_, flat), seconds(start, step), seconds(wait)))
    print(json.dumps(times), flush=True)


def memory(process: psutil.Process) -> int:
    """Proportional set size with the children's, so that shared memory is counted once."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            total += member.memory_full_info().pss
    return total


def run(name: str, options: argparse.Namespace, sampled: bool) -> tuple[list[list[float]], int]:
    """The times of each round, and the peak growth of memory if it is `sampled`."""
    rounds = 2 if sampled else options.rounds + 1
    arguments = [f"--method={name}", f"--megabytes={options.megabytes}", f"--rounds={rounds}"]
    command = [sys.executable, Path(__file__).resolve(), *arguments]
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as directory,
        subprocess.Popen(
            command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as child,
    ):
        assert child.stdin and child.stdout
        child.stdout.readline()
        process = psutil.Process(child.pid)
        peak = before = memory(process)
        child.stdin.close()
        while sampled and child.poll() is None:
            peak = max(peak, memory(process))
            time.sleep(0.02)
        return json.loads(child.stdout.readline()), peak - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=400)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--directory", help="where to save; by default the temporary directory")
    parser.add_argument("--method", choices=METHODS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.method:
        measure(options.method, options.megabytes, options.rounds)
        return 0

    print("| method | stall, ms | over a copy | first stall, ms | written after, ms | memory |")
    print("|---|---|---|---|---|---|")
    missed = []
    for name in METHODS:
        (first, *later), _ = run(name, options, sampled=False)
        growth = run(name, options, sampled=True)[1] / (options.megabytes * 10**6)
        # The best of each, since other work on the machine only ever adds time.
        stall = min(stall for _, stall, _ in later)
        ratio = stall / min(copy for copy, _, _ in later)
        total = min(stall + rest for _, stall, rest in later)
        print(
            f"| {name} | {stall * 1e3:.0f} | {ratio:.2f} | {first[1] * 1e3:.0f} "
            f"| {total * 1e3:.0f} | {growth:.2f} |",
            flush=True,
        )
        if name in BACKGROUND and (ratio > MAX_STALL or growth > MAX_GROWTH):
            missed.append(name)
    if missed:
        print(f"Over {MAX_STALL} copies or {MAX_GROWTH} states: {'; '.join(missed)}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
