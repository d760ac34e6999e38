"""Peak memory of each rank under `parallel.shard`, as a share of one worker's.

    python benchmarks/memory.py [--shard 4] [--layers 8] [--width 1024]

It trains a gpt with AdamW through the real command, with saves and fault tolerance as they are by
default, and then resumes it. A peak is the kernel's high-water mark of resident memory, so it
covers start-up, steps, saves, the load and writing the result. The interpreter's own is the peak of
the same launch with a model of width 16. It needs Linux, about 12 GB of memory and 6 GB of disk.
"""

import argparse
import contextlib
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workloads import TRAIN, events

TARGET = 0.45
LAUNCHES = {"start, 2 steps, 2 saves": "steps=2", "load, 1 step, 1 save": "steps=3"}
MIB = 2**20


def high_water_mark(pid: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024
    return 0


def worker_pids(run: Path) -> list[int]:
    return [row["pid"] for row in events(run, "worker_started")]


def peaks(words: list[str], run: Path) -> tuple[int, int]:
    """Of the worker that takes the most, and of the supervisor."""
    earlier, marks = len(worker_pids(run)), dict[int, int]()
    with subprocess.Popen([*TRAIN, *words, f"run_dir={run}"], stdout=subprocess.DEVNULL) as launch:
        while launch.poll() is None:
            for pid in (launch.pid, *worker_pids(run)[earlier:]):
                marks[pid] = max(marks.get(pid, 0), high_water_mark(pid))
            time.sleep(0.05)
    if launch.returncode:
        sys.exit(f"train ended with status {launch.returncode}")
    supervisor = marks.pop(launch.pid)
    return max(marks.values()), supervisor


def measure(
    text: Path, shard: int, batch: int, layers: int, width: int
) -> dict[str, tuple[int, int]]:
    """For each launch, its `peaks` above the interpreter's own."""
    words = [f"data.path={text}", "data=text", "data.context=16", "data.valid=0.02", "model=gpt"]
    words += [f"model.layers={layers}", "model.heads=8", f"batch_size={batch}"]
    words += ["device=cpu", "threads=1", "sink.compile=false", f"parallel.shard={shard}"]
    words += ["checkpoint.every=1", "checkpoint.keep=1", "fault_tolerance.hang_timeout=10min"]
    with tempfile.TemporaryDirectory() as folder:
        own = peaks([*words, "model.width=16", "steps=1"], Path(folder, "tiny"))
        found = {
            name: peaks([*words, f"model.width={width}", length], Path(folder, "large"))
            for name, length in LAUNCHES.items()
        }
    print(f"shard {shard}: a worker's interpreter takes {own[0] / MIB:,.0f} MiB", flush=True)
    return {name: (worker - own[0], lead - own[1]) for name, (worker, lead) in found.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name, default in {"shard": 4, "layers": 8, "width": 1024}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    print(f"gpt of {12 * options.layers * options.width**2 / 1e6:.1f} million parameters in blocks")
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz \n", k=4000)))
        sharded, whole = (
            measure(text, shard, options.shard, options.layers, options.width)
            for shard in (options.shard, 1)
        )
    print(f"| launch | one worker, MiB | a rank of shard {options.shard} | share | supervisor |")
    print("|---|---|---|---|---|")
    shares = []
    for name in LAUNCHES:
        (one, _), (rank, supervisor) = whole[name], sharded[name]
        shares.append(rank / one)
        cells = f"{one / MIB:,.0f} | {rank / MIB:,.0f} | {rank / one:.0%} | {supervisor / MIB:,.0f}"
        print(f"| {name} | {cells} |")
    return int(max(shares) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
