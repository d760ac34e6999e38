"""Where a run keeps what."""

from pathlib import Path


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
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
        self.report = self.path / "report.html"
        self.stop = self.path / "STOP"
        self.model = self.path / "model.safetensors"
        self.checkpoints = self.path / "checkpoints"
        self.lock = self.path / ".lock"

    def holds_run(self) -> bool:
        """The config is the last file that a new run writes before it trains."""
        return self.config.is_file()
