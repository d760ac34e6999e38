"""A live `train` whose output a test reads as it comes."""

import contextlib
import os
import re
import select
import signal
import tempfile
import time
from pathlib import Path

from safetensors.numpy import load_file

from tests import support
from tests.forked import Forked
from tests.resilience.harness import Leash, precede

_PATIENCE_SECONDS = 300

SMALL = (
    f"data.path={support.DIGITS}",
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

PACED = ("callbacks.loss_monitor={}", "log_every=1", "checkpoint.every=20")
"""Keeps a run within about 100 steps of what the test has read, however busy the machine is.

The test reads the loss monitor's lines, and a leash holds the workers that far beyond the last.
"""
_SLACK = 60


class _Leash(Leash):
    """Holds every sink, also one of a single step."""

    def fit(self):
        precede("trainer.engine.loop:Loop._train", self._hold)

    def _hold(self, loop):
        while loop.progress.step > self._path.stat().st_size and not loop.alarms.any_due():
            loop.heartbeat.ticks += 1
            time.sleep(0.005)


class Launch:
    """A live `train` in a process group of its own. Its output is a pipe, or a given terminal."""

    def __init__(self, *arguments, cwd, env=None, terminal=None):
        self._reading, writing = terminal or os.pipe()
        self._output = bytearray()
        self._notes = tempfile.TemporaryDirectory()
        paced = set(PACED) <= set(arguments)
        self._leash = _Leash(Path(self._notes.name, "leash"), 0 if paced else None)
        environment = {**os.environ, **(env or {})}
        self._process = Forked(
            arguments,
            cwd=cwd,
            stdout=writing,
            env=environment,
            prepare=self._leash.fit if paced else None,
        )
        os.close(writing)
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill_all()
        os.close(self._reading)
        self._notes.cleanup()

    @property
    def output(self):
        return self._output.decode(errors="replace")

    def reach(self, step):
        """Read up to the loss monitor's line of `step`."""
        self._leash.allow(step + _SLACK)
        line = re.compile(rf"step {step:,}  train/loss".encode())
        while not line.search(self._output[-200:]):
            assert self._read(64), f"it ended before step {step}\n{self.output}"

    def hang_up(self):
        """Stop reading for good, as `train | head` does."""
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), self._reading)

    def finish(self, status=0):
        """A run that is expected to stop stays on its leash, so that it cannot finish first."""
        if status == 0:
            self._leash.allow(None)
        while self._read(2**16):
            pass
        assert self._process.wait(_PATIENCE_SECONDS) == status, self.output[-3000:]
        assert "Traceback" not in self.output, self.output[-3000:]
        return self.output

    def _read(self, size):
        assert select.select([self._reading], [], [], _PATIENCE_SECONDS)[0], "timed out"
        with contextlib.suppress(OSError):  # how a terminal says that it has ended
            self._output += (chunk := os.read(self._reading, size))
            return bool(chunk)
        return False


def start(run_dir, *arguments, **options):
    return Launch(*arguments, f"run_dir={run_dir}", cwd=run_dir.parent, **options)


def fit(run_dir, *arguments, status=0, **options):
    """Run to the end, check the exit status, and return all that was printed."""
    with start(run_dir, *arguments, **options) as launch:
        return launch.finish(status)


def interrupt(run_dir, *arguments, at, by=signal.SIGTERM, whole_group=False):
    """Signal a run soon after step `at`, and return the step of its newest checkpoint."""
    with start(run_dir, *arguments, *PACED) as launch:
        launch.reach(at)
        (os.killpg if whole_group else os.kill)(launch.pid, by)
        launch.finish(-by if by == signal.SIGKILL else 128 + by)
    return max(saved_steps(run_dir))


def saved_steps(run_dir):
    manifests = run_dir.glob("checkpoints/step-*/manifest.json")
    return sorted(int(path.parent.name.removeprefix("step-")) for path in manifests)


def weights(run_dir):
    """As bytes, so that equal means bit for bit."""
    tensors = load_file(run_dir / "model.safetensors")
    return {name: tensor.tobytes() for name, tensor in tensors.items()}


def logged(run_dir, name="train/loss"):
    """(step, value) for every row that has `name`."""
    rows = support.rows(run_dir / "metrics.jsonl")
    return [(row["step"], row[name]) for row in rows if name in row]


def contents(run_dir):
    return {path: path.read_bytes() for path in run_dir.rglob("*") if path.is_file()}
