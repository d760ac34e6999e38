"""Test scores of the default model for tables, given only the file and its label.

    python benchmarks/tabular.py FOLDER                # the five public tables, if FOLDER has them
    python benchmarks/tabular.py FOLDER adult --seeds 0 -- model=mlp
    python benchmarks/tabular.py FOLDER wine wide outlier   # these three need scikit-learn

The last three are written to a temporary folder, and scored beside gradient boosting, which
trains on the same split's training and validation rows.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

PUBLIC = {
    "digits": "label",
    "penguins": "species",
    "adult": "income",
    "banking77": "category",
    "diamonds": "price",
}
MADE = ("wine", "wide", "outlier")
TEST_FRACTION = 0.2


def write_table(name: str, path: Path) -> None:
    from sklearn import datasets

    if name == "wine":
        values, labels = datasets.load_wine(return_X_y=True)
    elif name == "wide":
        values, labels = datasets.make_classification(
            2000, 80, n_informative=12, n_redundant=8, n_classes=3, random_state=0
        )
    else:
        values, labels = datasets.load_breast_cancer(return_X_y=True)
        values[::100, 0] = 1e12  # a few, so that the training rows and the others get one
    header = ",".join([*(f"x{at}" for at in range(values.shape[1])), "label"])
    np.savetxt(path, np.c_[values, labels], "%.8g", ",", header=header, comments="")


def train(path: Path, label: str, seed: int, overrides: list[str]) -> tuple[float, float]:
    """The test score, and the CPU seconds of the whole command."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch) / "run"
        data = {"path": path, "label": label, "test": TEST_FRACTION, "split_seed": seed}
        arguments = [*(f"data.{key}={value}" for key, value in data.items()), *overrides]
        command = [sys.executable, "-P", "-m", "trainer", f"run_dir={run}", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        summary = json.loads((run / "summary.json").read_text())
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    seconds = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    score = summary["metrics"].get("test/accuracy", summary["metrics"].get("test/r2"))
    progress = f"{path.stem} {seed}: {score:.4f}, {summary['steps']:,} steps, {seconds:.0f} s"
    print(progress, file=sys.stderr)
    return score, seconds


def boost(path: Path, seed: int) -> float:
    from sklearn.ensemble import HistGradientBoostingClassifier

    from trainer.data import prepare
    from trainer.schema.data import TableSpec
    from trainer.schema.task import LabelRequest
    from trainer.signature import INPUTS, TARGET

    spec = TableSpec(
        path=str(path), label="label", valid=0, test=TEST_FRACTION, split_seed=seed, normalize=False
    )
    data = prepare(spec, LabelRequest("classification"))
    assert data.test is not None
    model = HistGradientBoostingClassifier(random_state=0)
    model.fit(data.train.arrays[INPUTS], data.train.arrays[TARGET])
    return float(model.score(data.test.arrays[INPUTS], data.test.arrays[TARGET]))


def main() -> None:
    arguments = sys.argv[1:]
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", help=", ".join([*PUBLIC, *MADE]))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options, overrides = parser.parse_args(arguments[:cut]), arguments[cut + 1 :]
    if unknown := set(options.tables) - {*PUBLIC, *MADE}:
        parser.error(f"no such table: {', '.join(sorted(unknown))}")

    print("| table | mean | each split | gradient boosting | most CPU seconds |")
    print("|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.tables or PUBLIC:
            path = (options.folder if name in PUBLIC else Path(scratch)) / f"{name}.csv"
            boosted = ""
            if name in MADE:
                write_table(name, path)
                boosted = f"{statistics.mean(boost(path, seed) for seed in options.seeds):.4f}"
            runs = [train(path, PUBLIC.get(name, "label"), s, overrides) for s in options.seeds]
            scores, seconds = zip(*runs, strict=True)
            each = ", ".join(f"{score:.4f}" for score in scores)
            mean = statistics.mean(scores)
            print(f"| {name} | {mean:.4f} | {each} | {boosted} | {max(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    main()
