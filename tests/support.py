"""Running `train` as a user does, and reading what it leaves behind."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile

import pytest

from tests.forked import Forked

ROOT = Path(__file__).resolve().parent.parent
DIGITS = ROOT / "recipes" / "data" / "digits.csv"
TRAIN = [sys.executable, "-P", "-m", "trainer"]


def shared(name):
    """A path in the reference data, which a plain clone does not have."""
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs the reference data ../shared/{name}")
    return path


def train(*arguments, cwd, status=0, env=None, timeout=300, prepare=None):
    """Run the command to its end, and check its exit status.

    With `env` it starts in a new interpreter, as some variables are read only then.
    Without, `prepare` is called in its process, first.
    """
    if env is None:
        done = _run_forked(arguments, cwd, timeout, prepare)
    else:
        command = [*TRAIN, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=cwd, env=env, capture_output=True, text=True, timeout=timeout
        )
    assert done.returncode == status, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    if status == 2:
        assert "Traceback" not in done.stderr, done.stderr
    return done


def _run_forked(arguments, cwd, timeout, prepare):
    with TemporaryFile("w+") as out, TemporaryFile("w+") as err:
        process = Forked(
            arguments, cwd=cwd, stdout=out.fileno(), stderr=err.fileno(), prepare=prepare
        )
        status = process.wait(timeout)
        process.kill_all()
        out.seek(0), err.seek(0)
        return subprocess.CompletedProcess(arguments, status, out.read(), err.read())


def rows(path):
    """The whole lines of a `.jsonl` file, which may be live."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def events(run_dir, name):
    return [row for row in rows(run_dir / "events.jsonl") if row["event"] == name]


def summary(run_dir):
    return json.loads((run_dir / "summary.json").read_text())


def wait_for(condition, timeout=120):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)
    return value


def mlp(input_width, outputs, seed=0, **options):
    from trainer.models import build_model
    from trainer.schema.model import MlpSpec
    from trainer.signature import ArrayInputs, Signature

    signature = Signature(ArrayInputs((input_width,)), "classification", outputs, examples=100)
    return build_model(MlpSpec(**options), signature, {}, seed)
