"""What all sections share: the options, the scratch folder, and how each side is started."""

import os
import sys
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from benchmarks.speed.contender import Contender
from benchmarks.speed.pacing import PACING
from benchmarks.workloads import ENDLESS, TRAIN, Workload


@dataclass(frozen=True)
class Stage:
    folder: Path
    device: str
    rounds: int
    seconds: float
    """The timed part of one turn."""
    entrants: Collection[str]
    """The peers and variants that were asked for."""
    cores: dict[str, list[int]]
    """`one` and `all`, or the one that was asked for."""

    @property
    def environment(self) -> dict[str, str]:
        """With a cache of the benchmark's own, unless the caller names one."""
        return {"TRAIN_CACHE": str(self.folder / "cache"), **os.environ}

    def cold_environment(self) -> dict[str, str]:
        """As on a machine that has never compiled."""
        empty = self.new_folder()
        places = {"TRAIN_CACHE": "train", "TORCHINDUCTOR_CACHE_DIR": "inductor", "TMPDIR": ""}
        return self.environment | {name: str(empty / place) for name, place in places.items()}

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.folder))

    def peer(self, name: str, workload: Workload, cores: list[int]) -> Contender:
        folder = self.new_folder() / "run"
        module = [sys.executable, "-m", "benchmarks.speed.peers"]
        command = [*module, name, workload.name, self.device, str(folder)]
        return Contender(name, command, folder, cores, self.environment)

    def train(self, name: str, workload: Workload, cores: list[int], *keys: str) -> Contender:
        folder = self.new_folder() / "run"
        logging = f"log_every={PACING[workload.name].log_every}"
        arguments = [*workload.definition(self.folder), ENDLESS, logging, *keys]
        return Contender(name, self.command(folder, *arguments), folder, cores, self.environment)

    def command(self, run_dir: Path, *arguments: str) -> list[str]:
        return [*TRAIN, *arguments, f"device={self.device}", f"run_dir={run_dir}"]
