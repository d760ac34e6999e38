"""The section that measures seconds from command to a target score, beside an expert's script.

Each side's schedule ends at about the step where it gets there. `train` has an empty cache.
"""

import csv
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.speed.commands import timed
from benchmarks.speed.contender import ROOT
from benchmarks.speed.experts import classifier
from benchmarks.speed.stage import Stage

_DATA = ROOT.parent / "shared/data"


class Job(NamedTuple):
    title: str
    data: Path
    metric: str
    target: float
    sides: Callable[[Path, Path], tuple[list[str], list[object]]]
    """From the data and a scratch folder, to `train`'s words and the script with its arguments."""

    def is_met_by(self, score: float) -> bool:
        return score <= self.target if self.metric.endswith("loss") else score >= self.target


def _fashion(data: Path, _: Path) -> tuple[list[str], list[object]]:
    return ["+experiment=fashion_mnist_quick", f"data.path={data}"], ["fashion", data]


def _shakespeare(data: Path, _: Path) -> tuple[list[str], list[object]]:
    return ["+experiment=shakespeare_muon", f"data.path={data}"], ["shakespeare", data]


def _minilm(data: Path, folder: Path) -> tuple[list[str], list[object]]:
    """Both sides train on half of the rows with the same settings, and test on a tenth."""
    with data.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    train, test = folder / "train.csv", folder / "test.csv"
    for path, own in ((train, rows[::2]), (test, rows[1::10])):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *own])
    words = [
        *("data=text", f"data.path={train}", f"data.test={test}", "data.valid=0"),
        *("data.label=category", "model=huggingface", f"model.name={classifier.MODEL}"),
        *(f"epochs={classifier.EPOCHS}", f"batch_size={classifier.BATCH}", "schedule=linear"),
        *(f"optimizer.lr={classifier.RATE}", f"schedule.warmup={classifier.WARMUP}"),
    ]
    return words, ["classifier", train, test]


JOBS = {
    "fashion": Job(
        "Fashion-MNIST", Path("/usr/share/datasets/fashion-mnist"), "test/accuracy", 0.92, _fashion
    ),
    "shakespeare": Job(
        "Shakespeare", _DATA / "tinyshakespeare.txt", "valid/loss", 1.76, _shakespeare
    ),
    "minilm": Job("MiniLM on Banking77", _DATA / "banking77.csv", "test/accuracy", 0.7, _minilm),
}


def against_expert(stage: Stage, job: Job) -> dict | None:
    """One run of each side. None if the data is missing; the scripts use no GPU."""
    if not job.data.exists() or stage.device != "cpu":
        return None
    words, (script, *arguments) = job.sides(job.data, stage.new_folder())
    run_dir = stage.new_folder()
    seconds, _ = timed(stage.command(run_dir, *words), stage.cold_environment())
    summary, timing = (
        json.loads((run_dir / f"{name}.json").read_text()) for name in ("summary", "timing")
    )
    ours = {"score": summary["metrics"][job.metric], "steps": summary["steps"], "seconds": seconds}
    ours["training"] = timing["training"] + timing["data"]
    command = [sys.executable, "-m", f"benchmarks.speed.experts.{script}", *map(str, arguments)]
    seconds, output = timed(command, stage.environment)
    return {"train": ours, "script": json.loads(output.splitlines()[-1]) | {"seconds": seconds}}


def notes(results: dict) -> Iterator[str]:
    for name, job in JOBS.items():
        if not (found := results.get(f"target/{name}")):
            continue
        ours, theirs = found["train"], found["script"]
        speeds = [side["steps"] / side["training"] for side in (ours, theirs)]
        yield (
            f"{job.title}, to a `{job.metric}` of {job.target}: `train` {_outcome(job, ours)}, and "
            f"the script {_outcome(job, theirs)}. `train` is "
            f"{theirs['seconds'] / ours['seconds']:.2f} times as fast"
            + (f", and its steps {speeds[0] / speeds[1]:.2f}." if name == "minilm" else ".")
        )


def _outcome(job: Job, side: dict) -> str:
    verb = "reaches" if job.is_met_by(side["score"]) else "falls short at"
    return f"{verb} {side['score']:.4f} in {side['seconds']:.0f} s"
