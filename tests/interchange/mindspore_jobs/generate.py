"""Writes the files of this folder with real MindSpore. The committed ones are from 2.7.0.

    MINDSPORE_PYTHON=PYTHON python -m tests.interchange.mindspore_jobs.generate

For each job of `jobs.py`, `NAME-1_20.ckpt` and `NAME-1_40.ckpt` are its saves at those steps.
"""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from trainer.engine.order import batch_of
from trainer.engine.timeline import Timeline
from trainer.schema.interval import Interval

HERE = Path(__file__).parent
EXAMPLES, BATCH_SIZE, BATCHES = 96, 8, 40


def generate(folder, interpreter):
    rng = np.random.default_rng(0)
    numbers, ids = rng.normal(size=(EXAMPLES, 16)), rng.integers(12, size=(EXAMPLES, 4))
    np.savez(folder / "numbers.npz", x=numbers.astype("f"), y=numbers[:, :3].argmax(1))
    np.savez(folder / "ids.npz", x=ids.astype("int32"), y=ids[:, :2].sum(1) % 3)
    # MindSpore is fed the order of a run with seed 0, in which step 20 lies within an epoch.
    timeline = Timeline(EXAMPLES, BATCH_SIZE, Interval(BATCHES, "steps"))
    order = [batch_of(0, timeline, step) for step in range(1, BATCHES + 1)]
    with tempfile.TemporaryDirectory() as scratch:
        np.save(Path(scratch, "order.npy"), order)
        command = [interpreter, HERE / "jobs.py", folder]
        subprocess.run(command, cwd=scratch, check=True, timeout=900)
        for file in Path(scratch).glob("saves/*.ckpt"):
            (folder / file.name).write_bytes(file.read_bytes())
    return folder


if __name__ == "__main__":
    generate(HERE, os.environ["MINDSPORE_PYTHON"])
