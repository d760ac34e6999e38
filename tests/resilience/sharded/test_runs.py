"""Through the command, on a small model with dropout: faults under a layout change no bit."""

import json
import os
import signal

import pytest

from tests import injection, support
from tests.checkpoint.stores import same_tensors, write_key
from tests.injection import Run, Trap, assert_identical, fit, inject
from tests.launcher import PipedCommand
from tests.resilience.sharded.layouts import (
    ALONE,
    LAYOUTS,
    kill_in_turn,
    last_checkpoint,
    save_again,
)
from trainer.checkpoint.format.weights_file import read_safetensors

SMALL = (
    "model.hidden=[16,11]",
    "steps=24",
    "eval_every=8",
    "ema.decay=0.9",
    "sink.size=2",
    "fault_tolerance.verify_every=4",
    "fault_tolerance.spares=0",
)
WRITING = "trainer.checkpoint.writer:Writer.write"
TAKING_A_SNAPSHOT = "trainer.resilience.snapshot_buffer:SnapshotBuffer.receive"


def each_layout(*in_ci):
    marked = [pytest.param(n, marks=() if n in in_ci else pytest.mark.slow) for n in LAYOUTS]
    return pytest.mark.parametrize("name", marked)


def under(name):
    return (*SMALL, *LAYOUTS[name])


def sources(recoveries):
    return [row.get("source") for row in recoveries]


@pytest.mark.parametrize("name", ["tensor", "replicas"])
def test_kills_from_outside(folder, undisturbed, name):
    recoveries = kill_in_turn(folder, undisturbed(*under(name)), under(name), [(6, 0), (14, 1)])
    assert sources(recoveries) == ["replica" if name == "replicas" else "snapshot"] * 2
    assert max(row["steps_lost"] for row in recoveries) <= (1 if name == "replicas" else 4)


@each_layout("pipeline")
def test_every_kind_of_fault(folder, undisturbed, name):
    faults = [("corrupt", 3, 1), ("memory", 7, 0), ("nonfinite", 10, 1), ("exception", 14, 1)]
    keys = [inject(*faults, ("disk_full", 15, 0)), "checkpoint.every=8"]
    with Run(folder, *under(name), *keys, "fault_tolerance.hang_timeout=4s", leash=19) as run:
        # The save of step 16 is in the background, and a stopped rank would keep it from failing.
        run.until(lambda: run.events("checkpoint_failed"))
        run.until(lambda: injection.last_logged_step(folder) >= 18)
        run.strike(run.ranks()[1], by=signal.SIGSTOP)
        run.finish()

    kinds = [kind for kind, _ in run.faults()]
    assert kinds == ["corrupt", "memory", "nonfinite", "exception", "disk_full", "hang"]
    assert {("corrupt", 1), ("memory", 0), ("hang", 1)} <= set(run.faults())
    assert "checkpoint" not in sources(run.events("recovered"))
    assert_identical(folder, undisturbed(*under(name)))


def test_the_disk_is_the_last_resort_and_a_stop_resumes(folder, undisturbed):
    with Run(folder, *under("shard"), "checkpoint.every=6", leash=9) as run:
        run.until(lambda: run.events("checkpoint_saved") and injection.last_logged_step(folder) > 8)
        for pid in run.ranks().values():  # or a quick recovery could come between the kills
            os.kill(pid, signal.SIGSTOP)
        run.strike(*run.ranks().values())
        run.send_signal(signal.SIGTERM)
        run.until(lambda: run.events("stopped"))
        run.finish(128 + signal.SIGTERM)
    assert [(row["source"], row["step"]) for row in run.events("recovered")] == [("checkpoint", 6)]

    assert fit(folder, recipe=()).events("resumed")[0]["step"] > 6
    assert_identical(folder, undisturbed(*under("shard")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shard", "replicas"])
def test_deaths_inside_a_save_a_snapshot_an_evaluation_and_the_result(folder, undisturbed, name):
    traps = [
        Trap(WRITING, rank=1, step=6),
        Trap(injection.SAVING, rank=0, step=12),
        Trap(injection.EVALUATING, rank=1, step=16),
        Trap(TAKING_A_SNAPSHOT if name == "shard" else injection.COMPARING, rank=0, step=20),
        Trap(injection.STORING_THE_RESULT, rank=0),
    ]
    run = fit(folder, *under(name), "checkpoint.every=6", traps=traps)
    assert run.faults() == [("kill", trap.rank) for trap in traps]
    assert "checkpoint" not in sources(run.events("recovered"))
    assert not list(folder.glob("checkpoints/.*"))
    assert_identical(folder, undisturbed(*under(name)))


@pytest.mark.slow
def test_a_run_that_gives_up_saves_what_the_neighbour_kept(folder, undisturbed):
    keys = [inject(("kill", 11, 1)), "fault_tolerance.replace_workers=false"]
    fit(folder, *under("shard"), *keys, status=1)
    assert last_checkpoint(folder).name == "step-8"
    fit(folder, recipe=())
    assert_identical(folder, undisturbed(*under("shard")))


def test_another_layout_loads_every_tensor_exactly(tmp_path, undisturbed):
    staged = save_again(undisturbed(*under("tensor")), tmp_path / "staged", LAYOUTS["pipeline"])
    alone = save_again(staged, tmp_path / "alone", ALONE)
    assert support.summary(alone)["metrics"] == pytest.approx(support.summary(staged)["metrics"])


def test_the_result_is_diagnosed_on_each_example_once(undisturbed):
    for name in ("replicas", "pipeline"):
        run_dir = undisturbed(*under(name))
        cells = json.loads((run_dir / "diagnostics.json").read_text())["splits"]["valid"]
        right = sum(count for true, predicted, count in cells["confusion"] if true == predicted)
        assert sum(count for *_, count in cells["confusion"]) == 359
        assert right / 359 == pytest.approx(support.summary(run_dir)["metrics"]["valid/accuracy"])


def test_slices_are_inspected_and_exported_whole(tmp_path, undisturbed):
    def train(*words):
        with PipedCommand(*words, f"run_dir={run_dir}", cwd=tmp_path) as launch:
            return launch.finish()

    run_dir = undisturbed(*under("tensor"))
    assert "whole state in slices" in train("mode=inspect")
    train("mode=export", "weights=24", "output=whole.safetensors")
    files = tmp_path / "whole.safetensors", run_dir / "model.safetensors"
    assert same_tensors(*(read_safetensors(path)[0] for path in files))


@pytest.mark.slow
def test_an_encrypted_run_is_mirrored_from_processes_and_resumed(tmp_path, folder, undisturbed):
    keys = [
        f"checkpoint.key_file={write_key(tmp_path / 'key')}",
        f"checkpoint.mirror={tmp_path / 'mirror'}",
        "checkpoint.background=process",
        "checkpoint.every=5",
        "checkpoint.best=1",
    ]
    fit(folder, *under("shard"), *keys, "steps=16")
    folder.rename(tmp_path / "lost")
    run = fit(folder, *under("shard"), *keys)
    assert run.events("resumed")[0]["step"] == 16
    assert not list(tmp_path.rglob("*.safetensors"))
    reference = undisturbed(*under("shard"))
    assert support.rows(folder / "metrics.jsonl") == support.rows(reference / "metrics.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_drill_passes(tmp_path, name):
    words = [*injection.RECIPE, *under(name), "steps=8", "checkpoint.every=3"]
    with PipedCommand("mode=drill", *words, cwd=tmp_path) as launch:
        assert "7 of 7 faults were tried, and none changed a bit" in launch.finish()
