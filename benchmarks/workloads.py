"""The workloads that the benchmarks share, for `train` and for its peers."""

import json
import statistics
import subprocess
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

TRAIN = [sys.executable, "-P", "-m", "trainer"]
EXAMPLES = 8192


@dataclass(frozen=True)
class Workload:
    name: str
    widths: tuple[int, ...]
    batch_size: int

    def data(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Random inputs, with labels that a linear model can learn."""
        generator = torch.Generator().manual_seed(0)
        inputs = torch.randn(EXAMPLES, self.widths[0], generator=generator).round(decimals=3)
        teacher = torch.randn(self.widths[0], self.widths[-1], generator=generator)
        return inputs, (inputs @ teacher).argmax(1)

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        layers = [m for pair in pairwise(self.widths) for m in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])

    def arguments(self, folder: Path) -> list[str]:
        """For `train`: the same data, model and batch, on one thread per worker."""
        table = folder / f"{self.name}.csv"
        if not table.exists():
            inputs, labels = self.data()
            names = [*(f"x{column}" for column in range(self.widths[0])), "label"]
            formats = ["%.3f"] * self.widths[0] + ["%d"]
            cells = np.column_stack([inputs, labels])
            np.savetxt(table, cells, formats, ",", header=",".join(names), comments="")
        return [
            f"data.path={table}",
            "data.label=label",
            "data.valid=0",
            "model=mlp",
            f"model.hidden={list(self.widths[1:-1])}",
            f"batch_size={self.batch_size}",
            "threads=1",
            "device=cpu",
            "sink.compile=true",
        ]


WORKLOADS = {
    "S": Workload("S", (64, 128, 10), batch_size=32),
    "M": Workload("M", (784, 256, 128, 10), batch_size=128),
}


def run_train(run_dir: Path, *arguments: str) -> None:
    subprocess.run(
        [*TRAIN, *arguments, f"run_dir={run_dir}"], check=True, stdout=subprocess.DEVNULL
    )


def events(run_dir: Path, name: str) -> list[dict]:
    path = run_dir / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [row for row in map(json.loads, lines) if row["event"] == name]


def training_seconds(run_dir: Path) -> float:
    """From the first worker's start until the result is stored."""
    return events(run_dir, "finished")[-1]["time"] - events(run_dir, "worker_started")[0]["time"]


def spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
