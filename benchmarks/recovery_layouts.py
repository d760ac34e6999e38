"""What a snapshot, a save and a kill cost under a layout: python benchmarks/recovery_layouts.py

Each layout trains workload T on one thread per worker. The pauses are timed inside the workers,
from the end of one step to the start of the next, so they include the checksums, the transfer to
the neighbour and the check of the loss. A kill is timed from the signal to the next completed step.
"""

import argparse
import json
import os
import random
import signal
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from recovery import Tail, running
from workloads import ENDLESS, TRAIN, WORKLOADS, events, spread

from trainer.engine.callback import Boundary, Callback

LAYOUTS = {
    "shard 2": (2, ["parallel.shard=2"]),
    "2 replicas of shard 2": (4, ["parallel.shard=2"]),
    "tensor 2": (2, ["parallel.tensor=2"]),
    "pipeline 2": (2, ["parallel.pipeline=2"]),
}
SNAPSHOT_EVERY, SAVE_EVERY = 2, 4


class Stopwatch(Callback):
    """It is called just before the run's own saving, and again before the next step."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._began = self._ended = 0.0

    def after_sink(self, boundary: Boundary) -> None:
        self._ended = time.perf_counter()

    def before_sink(self, step: int) -> None:
        work, pause = self._ended - self._began, time.perf_counter() - self._ended
        with self._path.open("a") as file:
            print(json.dumps({"step": step - 1, "work": work, "pause": pause}), file=file)
        self._began = time.perf_counter()


def measure(folder: Path, name: str, options: argparse.Namespace) -> dict[str, list[float]]:
    workers, degrees = LAYOUTS[name]
    run_dir, laps = folder / name, Tail(path := folder / f"{name}.jsonl")
    log, found = Tail(run_dir / "events.jsonl"), defaultdict(list)
    command = [
        *(*TRAIN, *WORKLOADS["T"].definition(folder), ENDLESS, f"run_dir={run_dir}"),
        *("threads=1", "device=cpu", "sink.size=1", f"parallel.workers={workers}", *degrees),
        f"fault_tolerance.verify_every={SNAPSHOT_EVERY}",
        f"checkpoint.every={SAVE_EVERY}",
        f"callbacks.stopwatch._target_={Path(__file__).stem}.Stopwatch",
        f"callbacks.stopwatch.path={path}",
    ]
    with running(command):
        laps.next(lambda row: row["step"] > SAVE_EVERY * (options.saves + 1))
        for row in (row for row in laps.rows if row["step"] > SAVE_EVERY):
            found["step"].append(row["work"])
            if row["step"] % SNAPSHOT_EVERY == 0:
                found["snapshot" if row["step"] % SAVE_EVERY else "save"].append(row["pause"])
        for kill in range(options.kills):
            while len(events(run_dir, "worker_ready")) <= workers + kill:
                time.sleep(0.1)
            time.sleep(random.uniform(0.3, 0.6))
            pids = {row["rank"]: row["pid"] for row in events(run_dir, "worker_started")}
            log.update()
            killed_at = time.monotonic()
            os.kill(pids[kill % workers], signal.SIGKILL)
            log.next(lambda row: row["event"] == "recovered")
            found["kill"].append(time.monotonic() - killed_at)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=[*LAYOUTS])
    parser.add_argument("--saves", type=int, default=5)
    parser.add_argument("--kills", type=int, default=5)
    options = parser.parse_args()
    random.seed(0)
    os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parent)
    columns = ["step", "snapshot", "save", "kill"]
    print("| seconds | " + " | ".join(columns) + " |\n" + "|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as folder:
        for name in options.layouts:
            found = measure(Path(folder), name, options)
            cells = [name, *(spread(found[column], ".3f") for column in columns)]
            print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
