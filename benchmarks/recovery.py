"""What a kill costs, and what being ready for one costs: python benchmarks/recovery.py PART

Three workers train workload M, on one thread each.

latency   From a SIGKILL to the next completed step, by this script's clock. Beside it, torchrun
          and, given --torchft, torchft. They listen on every interface, so they are run in a
          network namespace that has only loopback (needs `unshare` and `ip`).
goodput   Steps in 15 s that begin with a kill, over steps in 15 s without, by turns in one run.
overhead  CPU time of a whole command with fault tolerance, over one with all of it switched off.
          The two run at once, so that they meet the same machine.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from workloads import ENDLESS, TRAIN, WORKLOADS, events, run_train, spread

WORKERS = 3
WINDOW_SECONDS = 15
SWITCHED_OFF = [
    f"fault_tolerance.{key}=false"
    for key in ("save_on_failure", "replace_workers", "repair", "rollback")
]
LOOPBACK_ONLY = [
    *("unshare", "--net", "--uts", "--map-root-user", "sh", "-c"),
    *('ip link set lo up && hostname localhost && exec "$@"', "sh"),
]


class Tail:
    """Follows a file of JSON lines."""

    def __init__(self, path: Path) -> None:
        self.rows: list[dict] = []
        self._path = path
        self._read = 0

    def update(self) -> list[dict]:
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._read)
            *lines, _ = file.read().split(b"\n")
            self._read += sum(len(line) + 1 for line in lines)
            self.rows += map(json.loads, lines)
        return self.rows

    def next(self, fits: Callable[[dict], bool]) -> dict:
        """Wait for a row that fits, among those that are yet to be read."""
        deadline = time.monotonic() + 300
        while time.monotonic() < deadline:
            seen = len(self.rows)
            if found := next(filter(fits, self.update()[seen:]), None):
                return found
            time.sleep(0.002)
        raise TimeoutError(self._path)


@contextlib.contextmanager
def running(command: list[str], stderr: int | None = None) -> Iterator[None]:
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=stderr)
    try:
        yield
    finally:
        for member in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()


def arguments(folder: Path) -> list[str]:
    return [*WORKLOADS["M"].arguments(folder), f"parallel.workers={WORKERS}", "sink.size=16"]


def ranks_once_a_spare_is_ready(run_dir: Path) -> dict[int, int]:
    while len(events(run_dir, "worker_ready")) <= max(len(events(run_dir, "worker_started")), 3):
        time.sleep(0.1)
    return {row["rank"]: row["pid"] for row in events(run_dir, "worker_started")}


def train_latencies(folder: Path, kills: int) -> Iterator[tuple[float, int]]:
    run_dir = folder / "latency"
    log = Tail(run_dir / "events.jsonl")
    with running([*TRAIN, *arguments(folder), ENDLESS, f"run_dir={run_dir}"]):
        for kill in range(kills):
            victim = ranks_once_a_spare_is_ready(run_dir)[kill % WORKERS]
            time.sleep(random.uniform(0.3, 0.6))
            log.update()
            killed_at = time.monotonic()
            os.kill(victim, signal.SIGKILL)
            # It is logged when the new group reports its first completed step.
            recovered = log.next(lambda row: row["event"] == "recovered")
            yield time.monotonic() - killed_at, recovered["steps_lost"]


def peer_latencies(name: str, python: str, folder: Path, kills: int) -> Iterator[tuple[float, int]]:
    (folder := folder / name).mkdir()
    log, script = Tail(folder / "steps.jsonl"), Path(__file__).with_name("recovery_peers.py")
    with running([*LOOPBACK_ONLY, python, str(script), name, str(folder)], subprocess.DEVNULL):
        for kill in range(kills):
            log.next(lambda row: row["workers"] == WORKERS)
            time.sleep(random.uniform(1, 2))
            last = log.next(lambda row, rank=kill % WORKERS: row["rank"] == rank)
            time.sleep(random.uniform(0, 0.05))  # or it would always strike between two steps
            log.update()
            killed_at = time.monotonic()
            os.kill(last["pid"], signal.SIGKILL)
            first = log.next(lambda row, group=last["group"]: row["group"] > group)
            seconds = time.monotonic() - killed_at
            reached = max(row["step"] for row in log.rows if row["group"] == last["group"])
            yield seconds, max(reached + 1 - first["step"], 0)


def latency(folder: Path, options: argparse.Namespace) -> None:
    trainers = {"train": train_latencies(folder, options.kills)}
    for name, python in [("torchrun", sys.executable), ("torchft", options.torchft)]:
        if python and options.peer_kills:
            trainers[name] = peer_latencies(name, python, folder, options.peer_kills)
    print("| | kills | seconds to the next step | steps lost |\n|---|---|---|---|")
    for name, measurements in trainers.items():
        if measured := list(measurements):
            seconds, lost = map(list, zip(*measured, strict=True))
            cells = [name, str(len(seconds)), spread(seconds, ".3f"), spread(lost, ".0f")]
            print("| " + " | ".join(cells) + " |", flush=True)


def goodput(folder: Path, options: argparse.Namespace) -> None:
    run_dir = folder / "goodput"
    log = Tail(run_dir / "metrics.jsonl")
    steps: dict[bool, list[int]] = {False: [], True: []}
    command = [*TRAIN, *arguments(folder), ENDLESS, "log_every=16", f"run_dir={run_dir}"]
    with running(command):
        for window in range(2 * options.rounds):
            disturbed = window % 4 in (1, 2)  # so that a drift of the machine cancels out
            victim = ranks_once_a_spare_is_ready(run_dir)[window % WORKERS]
            log.update()
            first = log.next(lambda _: True)["step"]
            if disturbed:
                os.kill(victim, signal.SIGKILL)
            time.sleep(WINDOW_SECONDS)
            steps[disturbed].append(log.update()[-1]["step"] - first)
    print(f"steps in {WINDOW_SECONDS} s: {steps[False]} undisturbed, {steps[True]} with a kill")
    print(f"goodput: {sum(steps[True]) / sum(steps[False]):.1%}")


def overhead(folder: Path, options: argparse.Namespace) -> None:
    run_train(folder / "compile", *arguments(folder), "steps=1")
    ratios = []
    for number in range(options.rounds):
        command = [*TRAIN, *arguments(folder), f"steps={options.steps}"]
        processes = [
            subprocess.Popen(
                [*command, *extra, f"run_dir={folder / f'{name}-{number}'}"],
                stdout=subprocess.DEVNULL,
            )
            for name, extra in [("on", []), ("off", SWITCHED_OFF)]
        ]
        on, off = map(cpu_seconds, processes)
        print(f"CPU seconds: {on:.1f} with fault tolerance, {off:.1f} without", flush=True)
        ratios.append(on / off - 1)
    print(f"overhead: {spread(ratios, '+.1%')}")


def cpu_seconds(process: subprocess.Popen) -> float:
    """Of the command and all its workers."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(status), process.args)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parts = {part.__name__: part for part in (latency, goodput, overhead)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--kills", type=int, default=21)
    parser.add_argument("--peer-kills", type=int, default=3)
    parser.add_argument("--torchft", metavar="PYTHON", help="an interpreter that has torchft")
    parser.add_argument("--rounds", type=int, default=4, help="for goodput and overhead")
    parser.add_argument("--steps", type=int, default=5000, help="for overhead")
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](Path(folder), options)


if __name__ == "__main__":
    main()
