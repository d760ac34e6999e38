"""The run that every test of several hosts trains."""

from tests.support import DIGITS, rows

RECIPE = [
    f"data.path={DIGITS}",
    "data.label=label",
    "model.hidden=[16]",
    "model.dropout=0.2",
    "steps=600",
    "log_every=1",
    "eval_every=100",
    "sink.size=8",
    "sink.compile=false",
    "fault_tolerance.spares=0",
]


def outcome(run_dir):
    return (run_dir / "model.safetensors").read_bytes(), rows(run_dir / "metrics.jsonl")
