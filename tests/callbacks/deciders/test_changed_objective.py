"""A resumed run compares no score with one of another meaning."""

import json

import numpy as np
import pytest

from tests.launcher import fit
from tests.support import SMALL, logged, saved_steps, summary
from trainer.checkpoint.format.manifest import read_manifest

QUICK = ("sink.compile=false", "threads=1", "eval_every=10")
WATCHING = "callbacks.early_stopping={patience:3,restore_best:true}"


def table(home, label):
    chance = np.random.default_rng(0)
    lines = (f"{x:.5f},{label(x + chance.normal())}\n" for x in chance.normal(size=600))
    (home / "table.csv").write_text("x,y\n" + "".join(lines))
    return "data.path=table.csv", "data.label=y", "model.hidden=[8]", "optimizer.lr=0.02", *QUICK


def rare(value):
    return "fraud" if value > 1 else "ok"


def best_of(run_dir, metric, count, steps, pick=min):
    sign = 1 if pick is min else -1
    rows = [(sign * value, step) for step, value in logged(run_dir, metric) if step in steps]
    return {step for _, step in sorted(rows)[:count]}


@pytest.mark.parametrize(
    ("first", "then"), [("loss", "accuracy"), ("accuracy", "loss")], ids=["to higher", "to lower"]
)
def test_each_objective_keeps_its_own_best_checkpoints(tmp_path, first, then):
    run_dir, picks = tmp_path / "run", {"loss": min, "accuracy": max}
    keys = *SMALL, *QUICK, "checkpoint={keep:1,best:2}"
    fit(run_dir, *keys, "steps=50", f"objective.metric=valid/{first}")
    fit(run_dir, "steps=100", f"objective.metric=valid/{then}")
    before = best_of(run_dir, f"valid/{first}", 2, range(51), picks[first])
    after = best_of(run_dir, f"valid/{then}", 2, range(51, 101), picks[then])
    assert set(saved_steps(run_dir)) == {*before, 50, *after, 100}


@pytest.mark.parametrize(
    ("label", "first", "then"),
    [
        (float, "task.loss=huber", "task.loss=mae"),
        (rare, "task.class_weights={ok:50}", "task.class_weights=balanced"),
    ],
    ids=["loss", "class weights"],
)
def test_a_loss_on_another_scale_starts_the_comparison_afresh(tmp_path, label, first, then):
    run_dir = tmp_path / "run"
    keys = *table(tmp_path, label), WATCHING, "checkpoint={keep:1,best:1}"
    fit(run_dir, *keys, first, "steps=30")
    fit(run_dir, then, "steps=300")
    losses, ended = dict(logged(run_dir, "valid/loss")), summary(run_dir)
    (best,) = best_of(run_dir, "valid/loss", 1, range(31, 301))
    assert losses[best] > losses[30], "the new scale must be the larger, or this shows nothing"
    assert ended["steps"] == best + 30
    assert ended["metrics"]["valid/loss"] <= losses[best]
    assert best in saved_steps(run_dir)


def forget_objectives(run_dir, **scores):
    """Make the newest checkpoint one that records no definitions, with these best scores."""
    folder = run_dir / f"checkpoints/step-{saved_steps(run_dir)[-1]}"
    manifest = read_manifest(folder)
    progress = json.loads(json.dumps(manifest.progress))
    del progress["objectives"]
    for name, value in scores.items():
        progress["best_metrics"][f"valid/{name}"] = value
        progress["callbacks"]["early_stopping"]["best"][f"valid/{name}"] = value
    older = manifest.model_copy(update={"progress": progress, "objective": None})
    (folder / "manifest.json").write_bytes(older.encode())


FROZEN = (
    *("optimizer.lr=1e-12", "objective.metric=valid/f1", "steps=30"),
    "callbacks.early_stopping.patience=3",
)
"""No score ever improves, so the run stops at step 40 if it is made longer."""


@pytest.mark.parametrize(("scores", "stops_at"), [({}, 40), ({"f1": 0.99}, 70)])
def test_an_older_checkpoint_keeps_its_patience_unless_the_metric_changed(
    tmp_path, scores, stops_at
):
    run_dir = tmp_path / "run"
    fit(run_dir, *table(tmp_path, rare), *FROZEN)
    forget_objectives(run_dir, **scores)
    fit(run_dir, "steps=100")
    assert (summary(run_dir)["steps"], summary(run_dir)["exact"]) == (stops_at, not scores)


@pytest.mark.parametrize(
    ("key", "rule"),
    [("schedule.warmup=45", "warm-up"), ("callbacks.early_stopping.restore_best=true", "restore")],
)
def test_an_older_checkpoint_that_meets_a_newer_rule_is_not_exact(tmp_path, key, rule):
    run_dir = tmp_path / "run"
    fit(run_dir, *table(tmp_path, rare), *FROZEN, key)
    forget_objectives(run_dir)
    fit(run_dir, "steps=100")
    (reason,) = summary(run_dir)["inexact_reasons"]
    assert rule in reason


def test_another_positive_class_is_another_metric(tmp_path):
    run_dir = tmp_path / "run"
    fit(run_dir, *table(tmp_path, rare), *FROZEN, "parallel.workers=2")
    fit(run_dir, "steps=100", "task.positive_class=ok")
    assert summary(run_dir)["steps"] == 70
    assert summary(run_dir)["inexact_reasons"] == ["valid/f1 changed its meaning after step 30"]
