"""A step with 10 million ids and with 1,000: python benchmarks/embedding_table.py [KEY=VALUE...]

All runs read one file, which has a column of each size, and keep the default fault tolerance. A
step is timed by the wall clock, with all that happens between steps. A last run saves often, for
the bytes that a save writes. Further keys go to every run.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

MOST_RATIO = 1.5
FEW = 1000
HELD_OUT = 2000
LAP = 200
"""Steps between readings of the clock, and by default between comparisons of the workers."""
WARM_LAPS = 2


def write_table(path: Path, ids: int) -> None:
    """Each row has an id of its own in `many`, which is the hardest case, and one of `few`."""
    draw, rows = np.random.default_rng(0), ids + HELD_OUT
    x, words = draw.integers(4, size=rows), pa.array(["a", "b", "c", "d"])
    columns = {"many": draw.permutation(rows), "few": draw.integers(FEW, size=rows)}
    columns |= {"x": words.take(x), "y": words.take((x + draw.integers(4, size=rows)) // 4)}
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(quoting_style="none"))


def note_time(moment) -> None:
    with (moment.run_dir.parent / "times").open("a") as file:
        print(time.monotonic(), file=file)


def run(table: Path, column: str, steps: int, *words: str) -> tuple[float, float, list[dict]]:
    """Returns the seconds until the first lap's end, those of a step, and the saves."""
    folder, other = Path(tempfile.mkdtemp(dir=table.parent)), {"many": "few", "few": "many"}[column]
    rows = table.read_bytes().count(b"\n") - 1
    command = [sys.executable, "-m", "trainer", f"data.path={table}", "data.label=y", "device=cpu"]
    command += [f"data.columns.{column}=embedding", f"data.ignore=[{other}]", f"steps={steps}"]
    command += [f"data.valid={HELD_OUT / rows:.12f}", "threads=1", f"run_dir={folder / 'run'}"]
    command += [f"callbacks.hooks={{on_train_step_end:embedding_table.note_time,every:{LAP}}}"]
    paths = [str(Path(__file__).parent), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TRAIN_CACHE": str(folder / "cache")}
    began = time.monotonic()
    subprocess.run([*command, *words], env=env, check=True, stdout=subprocess.DEVNULL)
    times = list(map(float, (folder / "times").read_text().split()))
    events = map(json.loads, (folder / "run" / "events.jsonl").read_text().splitlines())
    saves = [event for event in events if event["event"] == "checkpoint_saved"]
    shutil.rmtree(folder)
    timed = times[WARM_LAPS - 1 :]
    return times[0] - began, (timed[-1] - timed[0]) / (len(timed) - 1) / LAP, saves


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ids", type=int, default=10_000_000)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--parts", type=lambda text: text.split(","), default="one,two,saves")
    parser.add_argument("keys", nargs="*")
    options, ratios = parser.parse_args(), []
    layouts = {"one": [], "two": ["parallel.workers=2"], "shard": ["parallel.shard=2"]}
    with tempfile.TemporaryDirectory() as folder:
        write_table(table := Path(folder) / "table.csv", options.ids)
        for part in filter(layouts.__contains__, options.parts):
            seconds = []
            for column, ids in {"few": FEW, "many": options.ids}.items():
                start, step, _ = run(table, column, options.steps, *layouts[part], *options.keys)
                print(f"{part}, {ids:,} ids: {step * 1e3:.3f} ms a step, after {start:.1f} s")
                seconds.append(step)
            ratios.append(seconds[1] / seconds[0])
            print(f"{part}: ratio {ratios[-1]:.2f} (at most {MOST_RATIO})", flush=True)
        if "saves" in options.parts:
            for save in run(table, "many", 5 * LAP, f"checkpoint.every={LAP}", *options.keys)[2]:
                size, stall = save["bytes_written"] / 1e6, save["stall_seconds"]
                print(f"save of step {save['step']:,}: {size:,.1f} MB, waited for {stall:.2f} s")
    return int(any(ratio > MOST_RATIO for ratio in ratios))


if __name__ == "__main__":
    sys.exit(main())
