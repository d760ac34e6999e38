"""What the default `threads` costs on a busy machine, and what guarding against that costs.

    python -m benchmarks.busy_machine [--sections busy] [--workloads M C] [--compile false]
    python -m benchmarks.busy_machine --sections idle --against CHECKOUT

busy:  the default against `threads=1`, beside four busy processes for each core.
apart: the same, with each of those in a session of its own. Linux may share cores out by session.
idle:  the default against that of another checkout. Keep the machine otherwise idle.

It fails if the default misses a target.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import yaml

from benchmarks.speed.contender import Contender
from benchmarks.speed.race import started, take_turns
from benchmarks.speed.stage import Stage
from benchmarks.workloads import ENDLESS, WORKLOADS

DIGITS = ("+experiment=digits", "model.hidden=[512,512]", "log_every=4", "epochs=null", ENDLESS)
BUSY_PER_CORE = 4
TARGETS = {"busy": 0.8, "apart": 0.8, "idle": 0.95}


def main() -> None:
    options = parse()
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        stage = Stage(Path(folder), "cpu", options.rounds, options.seconds, (), {})
        for compiles in options.compile:
            for workload in options.workloads:
                missed |= not measure(stage, workload, f"sink.compile={compiles}", options)
    sys.exit(missed)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--sections", nargs="+", choices=TARGETS, default=["busy"])
    lists = {"--workloads": ["digits", *WORKLOADS], "--compile": ["false", "true"]}
    for name, choices in lists.items():
        parser.add_argument(name, nargs="+", choices=choices, default=choices)
    parser.add_argument("--against", type=Path, help="for `idle`: a checkout of another version")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="the timed part of a turn")
    options = parser.parse_args()
    if "idle" in options.sections and not options.against:
        parser.error("the section `idle` needs --against")
    return options


def measure(stage: Stage, workload: str, key: str, options: argparse.Namespace) -> bool:
    """Print a line for each section. True if the targets are met."""
    default = side(stage, workload, "default", key)
    single = side(stage, workload, "threads=1", key, "threads=1")
    other = side(stage, workload, "the other", key)
    other = replace(other, environment={**other.environment, "PYTHONPATH": str(options.against)})
    baselines = {name: other if name == "idle" else single for name in options.sections}
    met = True
    with started([default, *{each.name: each for each in baselines.values()}.values()]):
        threads = yaml.safe_load((default.folder / "config.yaml").read_text())["threads"]
        for section, baseline in baselines.items():
            title = f"{section:6}{workload:7}{key:19}threads={threads:<3}"
            if baseline is single and threads == 1:
                print(f"{title}is the baseline", flush=True)
                continue
            with busy_processes(0 if section == "idle" else BUSY_PER_CORE, section == "apart"):
                take_turns([baseline, default], stage.rounds, stage.seconds)
            met &= report(title, default, baseline) >= TARGETS[section]
            default.speeds.clear()
            baseline.speeds.clear()
    return met


def side(stage: Stage, workload: str, name: str, *keys: str) -> Contender:
    cores = sorted(os.sched_getaffinity(0))
    if workload in WORKLOADS:
        contender = stage.train(name, WORKLOADS[workload], cores, *keys)
    else:
        folder = stage.new_folder() / "run"
        command = stage.command(folder, *DIGITS, *keys)
        contender = Contender(name, command, folder, cores, stage.environment)
    return replace(contender, own_session=False)


def report(title: str, contender: Contender, baseline: Contender) -> float:
    """The ratio is the median of those within a round."""
    ratios = [own / base for own, base in zip(contender.speeds, baseline.speeds, strict=True)]
    ratio, speed = statistics.median(ratios), statistics.median(contender.speeds)
    spread = f"{ratio:.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{title}{speed:9,.1f} steps/s, {spread} times {baseline.name}", flush=True)
    return ratio


@contextlib.contextmanager
def busy_processes(per_core: int, own_sessions: bool) -> Iterator[None]:
    loop = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    with contextlib.ExitStack() as stack:
        for _ in range(per_core * len(os.sched_getaffinity(0))):
            command = [sys.executable, "-S", "-c", loop]
            process = subprocess.Popen(command, start_new_session=own_sessions)
            stack.enter_context(process)
            stack.callback(process.kill)
        yield


if __name__ == "__main__":
    main()
