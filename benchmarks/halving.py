"""Successive halving beside the whole grid, on 27 settings of the digits recipe.

    python benchmarks/halving.py [KEY=VALUE ...]

The noise is the standard deviation of the grid's best setting over three seeds.
"""

import csv
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RECIPE = ("+experiment=digits", "threads=1", "logging.level=warning", *sys.argv[1:])
GRID = {
    "optimizer.lr": "1e-4,1e-3,1e-2",
    "model.dropout": "0,0.3,0.6",
    "model.hidden": "[16],[64],[256]",
}
METRIC = "valid/loss"


def sweep(directory: Path, *words: str) -> list[dict[str, str]]:
    command = [sys.executable, "-m", "trainer", "-m", *RECIPE, *words, f"run_dir={directory}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    with (directory / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def best(rows: list[dict[str, str]]) -> dict[str, str]:
    return min((row for row in rows if row[METRIC]), key=lambda row: float(row[METRIC]))


def main(scratch: Path) -> None:
    axes = [f"{key}={values}" for key, values in GRID.items()]
    found = {
        "grid": sweep(scratch / "grid", *axes),
        "halving": sweep(scratch / "halving", *axes, "hydra/sweeper=halving"),
    }
    for name, rows in found.items():
        steps, winner = sum(int(row["steps_trained"]) for row in rows), best(rows)
        print(f"{name}: {steps:,} steps, {METRIC} {winner[METRIC]} at {winner['directory']}")
    setting = [f"{key}={best(found['grid'])[key]}" for key in GRID]
    losses = [float(row[METRIC]) for row in sweep(scratch / "seeds", *setting, "seed=0,1,2")]
    print(f"noise: {statistics.stdev(losses):.4f}")
    files = (scratch / name / best(found["halving"])["directory"] for name in found)
    same = len({(folder / "model.safetensors").read_bytes() for folder in files}) == 1
    print(f"the winner has the bits of its run in the grid: {same}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
