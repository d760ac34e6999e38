"""Time `train` beside its peers: python -m benchmarks.speed, or make bench. It needs Linux."""

import argparse
import contextlib
import json
import os
import platform
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata, util
from pathlib import Path

import torch

from benchmarks.speed import commands, fine_tune, split, steady, targets
from benchmarks.speed.contender import ROOT, BenchmarkError
from benchmarks.speed.race import unlike_losses
from benchmarks.speed.stage import Stage
from benchmarks.speed.table import markdown
from benchmarks.workloads import WORKLOADS, spread

_SECTIONS = (
    "start",
    "steady",
    "limit",
    "workers",
    "shard",
    "shard-wide",
    "callbacks",
    "digits",
    "target",
    "sweep",
    "lora",
    "decoder",
)
_LORA_SIDES = (*fine_tune.TRL_VARIANTS, fine_tune.RECOMPUTING)
_ENTRANTS = (*steady.PEERS, "bf16", "eager")
_PACKAGES = {"keras": ("keras", "jax"), "lightning": ("lightning",)}


def main() -> int:
    options = _options()
    # Paused contenders must not outlive us, so a signal has to unwind the stack.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    allowed = sorted(os.sched_getaffinity(0))
    cores = {label: allowed[-1:] if label == "one" else allowed for label in options.cores}
    results = {
        "machine": _machine(options.device),
        "flops": {name: workload.flops() for name, workload in WORKLOADS.items()},
        "failures": {},
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        stage = Stage(
            Path(folder), options.device, options.rounds, options.seconds, options.peers, cores
        )
        for key, measure in _measurements(stage, options):
            print(key, flush=True)
            began = time.monotonic()
            try:
                if result := measure():
                    results[key] = result
                    _show(result)
                complaints = _complaints(key, result) if result else []
            except BenchmarkError as error:
                complaints = [str(error)]
            if complaints:
                results["failures"][key] = "; ".join(complaints)
            options.output.write_text(json.dumps(results, indent=1) + "\n")
            outcome = "FAILED after" if complaints else "took" if result else "cannot run here;"
            print(f"  {outcome} {time.monotonic() - began:.0f} s", flush=True)
    print(f"\n{markdown(results)}\n\nWritten to {options.output}")
    for key, reason in results["failures"].items():
        print(f"error: {key}: {reason}", file=sys.stderr)
    return 1 if results["failures"] else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    lists = {
        "sections": _SECTIONS,
        "workloads": tuple(WORKLOADS),
        "jobs": tuple(targets.JOBS),
        "peers": _ENTRANTS,
        "cores": ("one", "all"),
        "lora-sides": _LORA_SIDES,
    }
    for name, choices in lists.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="the timed part of one turn")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--output", type=Path, default=Path("runs/speed.json"))
    parser.add_argument(
        "--dolly",
        type=Path,
        default=ROOT.parent / "shared/data/dolly/train.jsonl",
        help="databricks-dolly-15k as JSON Lines, for the section lora",
    )
    parser.add_argument("--against", type=Path, help="another checkout, for the section start")
    parser.add_argument("--conversations", type=int, default=40, help="of the section lora")
    options = parser.parse_args()
    if options.rounds < 1 or not 0 < options.seconds <= 5:
        parser.error("--rounds must be at least 1, and --seconds above 0 and at most 5")
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    for peer in options.peers if "steady" in options.sections else ():
        if not all(map(util.find_spec, _PACKAGES.get(peer, ()))):
            parser.error(f"{peer} needs pip install '.[bench]'; or leave it out with --peers")
    if "lora" in options.sections and options.dolly.is_file() and not util.find_spec("trl"):
        parser.error("lora needs pip install '.[bench]'; or leave it out with --sections")
    return options


def _measurements(stage: Stage, options: argparse.Namespace) -> Iterator[tuple[str, Callable]]:
    per_workload = {
        "start": partial(commands.start_up, against=options.against),
        "steady": steady.against_peers,
    }
    once = {
        "limit": steady.limit,
        "decoder": steady.decoder,
        "workers": steady.two_workers,
        "shard": split.shard,
        "shard-wide": split.shard_wide,
        "callbacks": steady.default_callbacks,
        "digits": commands.digits,
        "sweep": commands.sweep,
        "lora": partial(
            fine_tune.against_trl,
            dolly=options.dolly,
            count=options.conversations,
            sides=options.lora_sides,
        ),
    }
    for section in (section for section in _SECTIONS if section in options.sections):
        if section in once:
            yield section, partial(once[section], stage)
        elif section == "target":
            for name in options.jobs:
                yield f"target/{name}", partial(targets.against_expert, stage, targets.JOBS[name])
        else:
            for name in options.workloads:
                yield f"{section}/{name}", partial(per_workload[section], stage, WORKLOADS[name])


def _complaints(key: str, result: dict | list[dict]) -> list[str]:
    if key == "sweep" and (result["builds"], result["points"]) != (1, len(commands.SWEPT_RATES)):
        return [f"{result['builds']} processes compiled, and {result['points']} points finished"]
    if key == "lora":
        return fine_tune.unlike_losses(result)
    return unlike_losses(result) if isinstance(result, list) and key != "limit" else []


def _show(result: dict | list[dict]) -> None:
    if "sides" in result:
        print(fine_tune.table(result))
        return
    if isinstance(result, dict):
        for name, value in result.items():
            print(f"  {name:20}{spread(value, '.2f') if isinstance(value, list) else value}")
        return
    for entry in sorted(result, key=lambda entry: entry.get("cores") == "all"):
        loss = "" if entry["loss"] is None else f"loss {entry['loss']:.3f}"
        speeds = spread(entry["speeds"], ",.1f")
        print(f"  {entry['name']:14}{entry.get('cores', ''):6}{speeds:36}{loss}".rstrip())


def _machine(device: str) -> dict:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(": ")[2] for line in lines if line.startswith("model name")]
    versions = {}
    for package in ("torch", "lightning", "keras", "jax", "trl"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return {
        "processor": names[0] if names else platform.machine(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": len(os.sched_getaffinity(0)),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "versions": versions,
    }


if __name__ == "__main__":
    sys.exit(main())
