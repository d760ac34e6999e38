"""One config, one result. A feature that must keep that promise adds a line to a table here."""

import functools
import signal

import pytest

from tests.launcher import fit, interrupt
from tests.support import SMALL, STEPS_PER_EPOCH, events, logged, saved_steps, summary, weights

STEPS = 400
BASE = (*SMALL, f"steps={STEPS}", "schedule=cosine", "schedule.warmup=10", "sink.compile=false")

# What shapes the bits. Each is compared with an undisturbed run of its own.
CONFIGS = {
    "eager": "",
    "compiled": "sink.compile=true",
    "batch-norm": "model.norm=batch optimizer=sgd optimizer.momentum=0.9 optimizer.clip_norm=1",
    "embedding": "data.columns.p20=embedding optimizer.clip_norm=1 ema.decay=0.7",
    "folds": "data.fold=all data.folds=2 model.norm=batch",
    "micro-batches": "micro_batch_size=3 optimizer=rmsprop optimizer.momentum=0.5",
    "regression": "task=regression optimizer=adagrad model.freeze=[fc1.bias]",
    "fp16": "precision=fp16 precision.init_loss_scale=1e6 precision.scale_window=9 "
    "ema.decay=0.99 recompute=true",
    "muon": "optimizer=muon optimizer.clip_norm=1",
    "steered": "callbacks.reduce_lr_on_plateau={patience:1,factor:0.7,min_delta:9} eval_every=25 "
    "callbacks.lr_milestones.at=[50,300]",
}

# (config, keys that must change no bit)
NEUTRAL = [
    *((config, f"sink.size={size}") for config in ("eager", "compiled") for size in (1, 37, -1)),
    ("eager", "checkpoint.every=23 eval_every=17 checkpoint.best=2"),
    ("compiled", "checkpoint.every=23 eval_every=17 checkpoint.background=none"),
    ("eager", "checkpoint.every=0.05s eval_every=0.03s"),
    ("eager", "sink.resident=false sink.prefetch=2 sink.size=37"),
    ("eager", "callbacks.time_monitor={} callbacks.history={} ~callbacks.progress"),
]

# (config, signal, whether the whole process group gets it, keys given on resume)
STOPS = [
    ("eager", signal.SIGTERM, False, ""),
    ("eager", signal.SIGINT, False, "sink.size=37 eval_every=50"),
    ("eager", signal.SIGINT, True, "sink.resident=false"),
    ("eager", signal.SIGKILL, False, ""),
    ("compiled", signal.SIGTERM, True, ""),
    ("compiled", signal.SIGINT, False, ""),
    ("compiled", signal.SIGKILL, True, "sink.size=-1"),
    ("batch-norm", signal.SIGKILL, False, ""),
    ("embedding", signal.SIGKILL, False, "sink.size=37 eval_every=17"),
    ("folds", signal.SIGKILL, False, "sink.size=37 sink.resident=false"),
    ("micro-batches", signal.SIGHUP, True, ""),
    ("regression", signal.SIGTERM, False, ""),
    ("fp16", signal.SIGKILL, False, "sink.size=37"),
    ("muon", signal.SIGKILL, False, "sink.size=37"),
    ("steered", signal.SIGUSR1, True, "sink.size=7"),
]


def arguments(config):
    return *BASE, *CONFIGS[config].split()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    @functools.cache
    def run(config):
        run_dir = tmp_path_factory.mktemp(config) / "run"
        fit(run_dir, *arguments(config))
        assert [step for step, _ in logged(run_dir)] == [*range(1, STEPS + 1)]
        return run_dir

    return run


def assert_same_result(run_dir, expected):
    assert logged(run_dir) == logged(expected)
    assert logged(run_dir, "lr") == logged(expected, "lr")
    assert weights(run_dir) == weights(expected)
    assert summary(run_dir)["metrics"] == summary(expected)["metrics"]
    assert summary(run_dir)["exact"]
    assert not events(run_dir, "compile_failed")


@pytest.mark.parametrize(("config", "keys"), NEUTRAL)
def test_neutral_keys_change_no_bit(config, keys, undisturbed, tmp_path):
    fit(tmp_path / "run", *arguments(config), *keys.split())
    assert_same_result(tmp_path / "run", undisturbed(config))


@pytest.mark.parametrize(
    ("config", "by", "whole_group", "keys"), STOPS, ids=lambda value: getattr(value, "name", None)
)
def test_stop_move_and_resume_change_no_bit(config, by, whole_group, keys, undisturbed, tmp_path):
    first, moved = tmp_path / "run", tmp_path / "another place" / "moved"
    step = interrupt(first, *arguments(config), at=70, by=by, whole_group=whole_group)
    assert 0 < step < STEPS_PER_EPOCH
    assert not (first / "model.safetensors").exists()
    if by != signal.SIGKILL:
        assert (summary(first)["status"], summary(first)["steps"]) == ("stopped", step)
        assert logged(first)[-1][0] == step, "a completed step was not saved"

    moved.parent.mkdir()
    first.rename(moved)
    fit(moved, "checkpoint.every=null", *keys.split())

    assert [event["step"] for event in events(moved, "resumed")] == [step]
    assert not events(moved, "fault")
    assert_same_result(moved, undisturbed(config))


def test_another_seed_gives_other_bits(undisturbed, tmp_path):
    fit(tmp_path / "run", *BASE, "seed=1")
    assert weights(tmp_path / "run") != weights(undisturbed("eager"))


def test_compiled_and_eager_runs_differ_only_in_rounding(undisturbed):
    eager, compiled = (dict(logged(undisturbed(config))) for config in ("eager", "compiled"))
    early = range(1, 51)  # later, a ReLU that rounding flips may part them
    assert [compiled[step] for step in early] == pytest.approx([eager[s] for s in early], rel=1e-4)


def test_a_finished_run_trained_further_equals_a_long_one(tmp_path):
    long, further = tmp_path / "long", tmp_path / "further"
    common = (*SMALL, "batch_size=32", "log_every=10")
    fit(long, *common, "epochs=3")
    fit(further, *common, "steps=37")
    assert "The learning rate stays at 0.003" in fit(further, "epochs=1")
    fit(further, "epochs=3")

    assert weights(further) == weights(long)
    # Each end adds a row of its own, which takes nothing from the next regular one.
    assert [row for row in logged(further) if row[0] not in (37, 45)] == logged(long)
    assert saved_steps(further)[-1] == 135
    assert summary(further)["exact"]
