"""Data for runs, and readers of what a run leaves behind. `tests.launcher` starts one."""

import json
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from tests.tiers import leave_unit_tier

ROOT = Path(__file__).resolve().parent.parent
DIGITS = ROOT / "recipes" / "data" / "digits.csv"

SMALL = (
    f"data.path={DIGITS}",
    "data.label=label",
    "device=cpu",
    "model.hidden=[16]",
    "model.dropout=0.2",
    "optimizer.lr=3e-3",
    "batch_size=4",
    "log_every=1",
)
"""A run with no length yet. Its epochs end in a short batch."""
STEPS_PER_EPOCH = 360


def shared(name):
    """A path in the reference data, which a plain clone does not have."""
    leave_unit_tier("reads the reference data")
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs the reference data ../shared/{name}")
    return path


def rows(path):
    """The whole lines of a `.jsonl` file, which may be live."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def events(run_dir, name):
    return [row for row in rows(run_dir / "events.jsonl") if row["event"] == name]


def summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def saved_steps(run_dir):
    manifests = run_dir.glob("checkpoints/step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)


def weights(run_dir):
    """As bytes, so that equal means bit for bit."""
    tensors = load_file(run_dir / "model.safetensors")
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def logged(run_dir, name="train/loss"):
    """(step, value) for every row that has `name`."""
    return [(row["step"], row[name]) for row in rows(run_dir / "metrics.jsonl") if name in row]


def contents(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}


def wait_for(condition, timeout=120):
    """Poll until `condition()` is true, and return its value."""
    deadline, began = time.monotonic() + timeout, time.thread_time()
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        # A condition that reads a whole log must not take a core from the run.
        time.sleep(min(0.1, max(0.005, 10 * (time.thread_time() - began))))
        began = time.thread_time()
    return value


def mlp(input_width, outputs, seed=0, **options):
    from trainer.models import build_model
    from trainer.schema.model import MlpSpec
    from trainer.signature import ArrayInputs, Signature

    signature = Signature(ArrayInputs((input_width,)), "classification", outputs, examples=100)
    return build_model(MlpSpec(**options), signature, {}, seed)
