"""Time and memory for a large table: python -m benchmarks.large_table [--rows 5000000]

Preparation is timed in CPU seconds with an empty cache, for the table and for a tenth of it. Memory
is the peak of the proportional set size (PSS), summed over all the processes of a short run.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.peak_memory import peak_pss

MOST_BYTES = 2 * 10**9
MOST_RATIO = 12

_PREPARE = """
import sys, time
import trainer.data.readers.table
from trainer.data import prepare
from trainer.schema.data import TableSpec
spec = TableSpec(path=sys.argv[1], label="label")
start = time.process_time()
prepare(spec)
print(time.process_time() - start)
"""


def write_table(path: Path, rows: int) -> None:
    """Seven columns of numbers, three of categories and a label: 42 inputs."""
    draw = np.random.default_rng(0)
    with path.open("wb") as file:
        for start in range(0, rows, 250_000):
            count = min(250_000, rows - start)
            numbers = draw.normal(50, 20, (7, count)).round(2)
            columns = {f"x{at}": pa.array(values) for at, values in enumerate(numbers)}
            for name, size in {"shop": 5, "town": 10, "item": 20}.items():
                names = pa.array([f"{name}{at}" for at in range(size)])
                columns[name] = names.take(draw.integers(size, size=count))
            columns["label"] = pa.array(["no", "yes"]).take((numbers[0] > numbers[1]).astype(int))
            options = csv.WriteOptions(include_header=not start, quoting_style="none")
            csv.write_csv(pa.table(columns), file, options)


def with_empty_cache(folder: Path) -> dict[str, str]:
    return os.environ | {"TRAIN_CACHE": tempfile.mkdtemp(dir=folder)}


def seconds_to_prepare(table: Path) -> float:
    command = [sys.executable, "-c", _PREPARE, str(table)]
    return float(subprocess.check_output(command, env=with_empty_cache(table.parent)))


def peak_bytes_of_training(table: Path) -> int:
    command = [sys.executable, "-m", "trainer", f"data.path={table}", "data.label=label"]
    command += ["model=mlp", "steps=50", "threads=1", "sink.compile=false"]
    command += [f"run_dir={table.parent / 'run'}"]
    return peak_pss(command, with_empty_cache(table.parent))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    rows = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        table, seconds = Path(folder) / "table.csv", []
        for count in (rows // 10, rows):
            write_table(table, count)
            seconds.append(seconds_to_prepare(table))
            size = table.stat().st_size / 1e6
            print(f"{count:,} rows ({size:,.0f} MB): prepared in {seconds[-1]:.2f} s", flush=True)
        ratio = seconds[1] / seconds[0]
        print(f"ratio: {ratio:.1f} (at most {MOST_RATIO})", flush=True)
        peak = peak_bytes_of_training(table)
        print(f"peak memory of training: {peak / 1e9:.2f} GB (under {MOST_BYTES / 1e9:.0f})")
    return int(ratio > MOST_RATIO or peak >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
