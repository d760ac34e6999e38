"""What a peer is to train, and its log."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.speed.pacing import PACING
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Job:
    workload: Workload
    device: str
    folder: Path


class Log:
    """Appends rows to `metrics.jsonl`. It waits for the device only when a row is due."""

    def __init__(self, job: Job) -> None:
        self._file = (job.folder / "metrics.jsonl").open("a", buffering=1)
        self._every = PACING[job.workload.name].log_every
        self._step = 0
        self._losses: list[Tensor] = []

    def add(self, loss: Tensor) -> None:
        self._losses.append(loss.detach())
        if len(self._losses) == self._every:
            self.write(self._every, torch.stack(self._losses).mean().item())
            self._losses.clear()

    def write(self, steps: int, mean_loss: float | None) -> None:
        self._step += steps
        self._file.write(json.dumps({"step": self._step, "train/loss": mean_loss}) + "\n")
