"""Runs with a large embedding table keep their bits through faults, whatever holds the table."""

import functools
import os
import shutil
import signal

import pytest
import torch

from tests.launcher import fit, precede, train
from tests.ratings import ratings_run
from tests.support import events, logged, summary, weights
from trainer.checkpoint.reader import read_checkpoint

SETTINGS = (
    *("steps=60", "sink.compile=false", "ema.decay=0.5", "eval_every=20", "data.valid=0.02"),
    *(
        "checkpoint.every=8",
        "fault_tolerance.verify_every=3",
        "callbacks.early_stopping.patience=9",
    ),
)
LAYOUTS = {"one": (), "two": ("parallel.workers=2",), "shard": ("parallel.shard=2",)}
TABLE = "model/embeddings.table.weight"


@pytest.fixture(scope="module")
def arguments(ratings):
    return lambda layout: (*ratings_run(ratings, 1024), *SETTINGS, *LAYOUTS[layout])


@pytest.fixture(scope="module")
def undisturbed(arguments, tmp_path_factory):
    @functools.cache
    def run(layout):
        fit(run_dir := tmp_path_factory.mktemp(layout) / "run", *arguments(layout))
        return run_dir

    return run


def assert_same_result(run_dir, expected):
    assert logged(run_dir) == logged(expected)
    assert logged(run_dir, "valid/loss") == logged(expected, "valid/loss")
    assert weights(run_dir) == weights(expected)
    assert summary(run_dir)["exact"]


def kill_at(step):
    supervisor = os.getpid()

    def kill(loop):
        # Another rank gets here before the first has committed the step's save.
        if loop.group.rank == 0 and loop.progress.step >= step:
            os.killpg(supervisor, signal.SIGKILL)

    precede("trainer.engine.loop:Loop._train", kill)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_killed_workers_and_a_killed_run_change_no_bit(arguments, undisturbed, layout, tmp_path):
    expected, run_dir = undisturbed(layout), tmp_path / "run"
    sizes = [event["bytes_written"] for event in events(expected, "checkpoint_saved")]
    assert sizes[2] < sizes[0] / 2

    kills = f"[{{kind:kill,step:29}},{{kind:kill,step:38,rank:{int(layout != 'one')}}}]"
    fit(run_dir, *arguments(layout), f"fault_tolerance.inject={kills}")
    assert len(events(run_dir, "fault")) == 2
    assert_same_result(run_dir, expected)

    run_dir = tmp_path / "killed"
    stop = functools.partial(kill_at, 40)
    words = *arguments(layout), "checkpoint.background=none", f"run_dir={run_dir}"
    train(*words, cwd=tmp_path, prepare=stop, status=-signal.SIGKILL)
    assert "patches" in (run_dir / "checkpoints/step-40/manifest.json").read_text()
    fit(run_dir)
    assert [event["step"] for event in events(run_dir, "resumed")] == [40]
    assert_same_result(run_dir, expected)


def flip_a_bit(marker, changed):
    """Once, after step 25 on rank 1: in a row that has just changed, or that never will."""

    def flip(loop):
        if loop.group.rank == 1 and loop.progress.step >= 25 and not marker.exists():
            marker.touch()
            live = loop.learner.state.snapshot()
            table = live.tensors[TABLE]
            row = live.changes[TABLE].stamps.argmax() if changed else table.abs().sum(1).argmin()
            table.view(torch.int32)[row, 0] ^= 1 << 22

    precede("trainer.engine.loop:Loop._train", flip)


@pytest.mark.parametrize("changed", [True, False])
@pytest.mark.parametrize("layout", ["two", "shard"])
def test_a_flipped_bit_in_a_row_is_repaired(arguments, undisturbed, layout, changed, tmp_path):
    flip = functools.partial(flip_a_bit, tmp_path / "flipped", changed)
    run_dir = tmp_path / "run"
    train(*arguments(layout), f"run_dir={run_dir}", cwd=tmp_path, prepare=flip)
    assert [event["kind"] for event in events(run_dir, "fault")] == ["corrupt"]
    assert_same_result(run_dir, undisturbed(layout))


def test_patched_slices_resume_on_one_worker_with_the_average_switched(undisturbed, tmp_path):
    shutil.copytree(undisturbed("shard"), run_dir := tmp_path / "run")
    assert "patches" in (run_dir / "checkpoints/step-60/manifest.json").read_text()
    fit(run_dir, "steps=61", "parallel.shard=1", "parallel.workers=1", "ema.decay=null")
    fit(run_dir, "steps=62", "ema.decay=0.5")
    first, last = (
        read_checkpoint(folder / f"checkpoints/step-{step}")[0].tensors
        for folder, step in ((undisturbed("shard"), 60), (run_dir, 62))
    )
    assert 0 < (first[TABLE] != last[TABLE]).any(dim=1).sum() <= 2 * 12
    # An average that starts anew lags only in the rows of the one step since.
    assert 0 < (last[TABLE.replace("model/", "average/")] != last[TABLE]).any(dim=1).sum() <= 12
