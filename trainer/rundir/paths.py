"""Where a run keeps what."""

import os
from pathlib import Path

from platformdirs import user_cache_path

SWEEP_MARKER = ".sweep"
SWEEP_RESULTS = "results.csv"


class RunDir:
    """The paths of a run's files."""

    def __init__(self, path: str | Path, known_as: Path | None = None) -> None:
        self.path = Path(path)
        self.known_as = known_as or self.path
        """The user's path, where `path` leads through a descriptor."""
        self.config = self.path / "config.yaml"
        self.launch = self.path / "launch.json"
        self.preprocessing = self.path / "preprocessing.json"
        self.metrics = self.path / "metrics.jsonl"
        self.events = self.path / "events.jsonl"
        self.summary = self.path / "summary.json"
        self.history = self.path / "history.json"
        self.timing = self.path / "timing.json"
        self.landscape = self.path / "landscape.json"
        self.diagnostics = self.path / "diagnostics.json"
        self.sample_answers = self.path / "sample_answers.json"
        self.report = self.path / "report.html"
        self.stop = self.path / "STOP"
        self.model = self.path / "model.safetensors"
        self.encrypted_model = self.path / "model.safetensors.enc"
        self.checkpoints = self.path / "checkpoints"
        self.frames = self.path / "frames"
        self.landscape_weights = self.path / "landscape"
        self.tensorboard = self.path / "tensorboard"
        self.exported_tensors = self.path / "tensors"
        self.mlflow = self.path / "mlflow.json"
        self.wandb = self.path / "wandb.json"
        self.lock = self.path / ".lock"

    def holds_run(self) -> bool:
        """Whether it has a config, the last file that a new run writes before it trains."""
        return self.config.is_file()

    def holds_sweep(self) -> bool:
        return (self.path / SWEEP_MARKER).exists() and not self.holds_run()


def cache_directory(kind: str) -> Path:
    return Path(os.environ.get("TRAIN_CACHE") or user_cache_path("train")) / kind


def run_of_weights(path: Path) -> RunDir | None:
    """The run that `path` is, or whose result or checkpoint it is."""
    path = Path(os.path.realpath(path))
    for run in map(RunDir, (path, *path.parents[:3])):
        is_named = path in (run.path, run.model, run.encrypted_model)
        is_named = is_named or path.is_relative_to(run.checkpoints)
        if is_named and os.path.isfile(run.config):  # noqa: PTH113 (Path's raises on a long name)
            return run
    return None
