"""`task=from_model` in whole runs: each form of loss, compiled, sharded and watched."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.launcher import train
from tests.support import events, rows, summary
from tests.tasks.making import PARTS, QUICK, numbers, read_csv, table_words, weights_of

TRUST = "trust_code=true"
SHARDED = "parallel.workers=2", "parallel.shard=2"


def fit(name, *words, model="OwnLoss", label="amount", steps=10):
    """Batches of 16 leave 8 examples at the end of an epoch, so that one is padded."""
    task = *table_words(label), "task=from_model", f"model._target_={PARTS}.{model}"
    common = *QUICK, "optimizer=sgd", "optimizer.lr=0.05", f"steps={steps}", f"run_dir={name}"
    train(*task, *common, *words, cwd=Path.cwd())
    return Path(name)


def last_row(run_dir):
    return rows(run_dir / "metrics.jsonl")[-1]


def test_each_form_of_a_loss_trains_alike(home, command):
    terms = fit("terms")
    row = last_row(terms)
    for split in ("train", "valid"):
        assert row[f"{split}/loss"] == pytest.approx(
            row[f"{split}/error"] + row[f"{split}/size"] / 10
        )
    others = {
        "each": ("model.form=each",),
        "mean": ("model.form=mean", "micro_batch_size=7"),
        "sharded": SHARDED,
        "sharded_mean": ("model.form=mean", *SHARDED),
    }
    for name, words in others.items():
        torch.testing.assert_close(weights_of(fit(name, *words)), weights_of(terms))
        found = last_row(Path(name))
        assert found == pytest.approx({key: row[key] for key in found})
    assert last_row(Path("sharded")).keys() == row.keys()

    # 45 rows do not divide between two workers.
    layout = TRUST, "run_dir=sharded_mean", "parallel.shard=2"
    train("mode=eval", *layout, "output=scores.json", cwd=home)
    assert json.loads(Path("scores.json").read_text()) == pytest.approx(
        {"valid/loss": row["valid/loss"]}
    )
    train("mode=predict", *layout, "input=valid.csv", "output=sharded.npz", cwd=home)
    command("mode=predict", TRUST, "run_dir=terms", "input=valid.csv", "output=whole.npz")
    for name in ("prediction", "hidden"):
        np.testing.assert_allclose(
            np.load("sharded.npz")[name], np.load("whole.npz")[name], atol=1e-5
        )


@pytest.mark.parametrize("layout", [(), SHARDED])
def test_a_frozen_teacher_stays_in_evaluation_mode(home, layout):
    words = "model.freeze=[teacher.*]", "eval_every=3", *layout
    run = fit("run", *words, model="Taught", label=None)
    assert last_row(run)["train/wavering"] == 0
    assert not weights_of(run)["teacher.1.running_mean"].any()


def test_parameters_that_get_no_gradient_are_named_in_the_plan(home, command):
    words = *table_words(None), "task=from_model", f"model._target_={PARTS}.Taught", "mode=check"
    assert "no gradient reached: teacher.0.weight, teacher.0.bias, teacher.1" in command(*words)
    assert "no gradient" not in command(*words, "model.freeze=[teacher.*]")


def test_a_model_that_samples_recovers_bit_for_bit(home):
    kill = "fault_tolerance.inject=[{kind:kill,step:6,rank:1}]"
    whole, killed = (
        fit(n, "model.form=samples", *SHARDED, *w) for n, w in [("a", ()), ("b", [kill])]
    )
    assert events(killed, "fault")
    torch.testing.assert_close(weights_of(killed), weights_of(whole), rtol=0, atol=0)
    assert summary(killed)["metrics"] == summary(whole)["metrics"]


@pytest.mark.slow
def test_compiled_it_logs_the_same_terms(home):
    eager, compiled = fit("eager"), fit("compiled", "sink.compile=true")
    assert not events(compiled, "compile_failed")
    assert last_row(compiled) == pytest.approx(last_row(eager), rel=1e-4)


def test_a_model_that_samples_runs_eagerly_and_resumes_bit_for_bit(home):
    words = "model.form=samples", "sink.compile=true"
    (fallback,) = events(fit("parts", *words, steps=5), "compile_failed")
    assert "draws random numbers" in fallback["reason"]
    torch.testing.assert_close(
        weights_of(fit("parts", *words)), weights_of(fit("whole", *words)), rtol=0, atol=0
    )


@pytest.mark.parametrize("form", ["samples", "mean"])
def test_monitors_change_no_bit(home, form):
    monitors = "callbacks=[flops,summary,landscape,profiler]"
    plain, watched = (
        fit("plain", f"model.form={form}"),
        fit("watched", f"model.form={form}", monitors),
    )
    torch.testing.assert_close(weights_of(watched), weights_of(plain), rtol=0, atol=0)
    assert (watched / "landscape.json").exists()
    assert not [row for row in rows(watched / "events.jsonl") if row["event"].endswith("failed")]


@pytest.mark.parametrize(
    ("model", "reason"),
    [("NeedsLabel", "needs the label"), ("FailsWithoutLabel", "fails without the label")],
)
def test_a_model_that_needs_the_label_is_told_that_it_cannot_predict(home, command, model, reason):
    run = f"run_dir={fit('run', model=model, steps=1)}", TRUST
    assert "valid/error" in command("mode=eval", *run)
    for words in (
        ("mode=predict", "input=valid.csv", "output=a.csv"),
        ("mode=export", "output=a.pt2"),
    ):
        assert f"Its forward {reason}" in command(*run, *words, status=2)
    assert not list(home.glob("a.*"))
    command("mode=export", *run, "output=a.safetensors")


def test_a_model_with_no_label_is_scored_and_predicts_from_its_graph(home, command):
    run = f"run_dir={fit('run', model='Autoencoder', label=None)}", TRUST
    command("mode=export", *run, "output=model.onnx")
    command("mode=eval", "weights=model.onnx", "input=valid.csv", "output=scores.json")
    loss = summary(Path("run"))["metrics"]["valid/loss"]
    assert json.loads(Path("scores.json").read_text()) == pytest.approx({"input/loss": loss})
    command("mode=predict", "weights=model.onnx", "input=valid.csv", "output=out.csv")
    assert list(table := read_csv("out.csv"))[-3:] == ["loss", "code_0", "code_1"]
    assert numbers(table["loss"]).mean() == pytest.approx(loss)


def test_on_running_text_it_continues_a_prompt(home, command):
    Path("text.txt").write_text("abcd\n" * 200)
    words = "data.path=text.txt", "data.context=8", f"model._target_={PARTS}.Bigram"
    train(
        *words, "task=from_model", *QUICK, "steps=40", "optimizer.lr=0.3", "run_dir=run", cwd=home
    )
    asked = "prompt=ab", "generate.tokens=6", "generate.temperature=0"
    assert command("mode=predict", "run_dir=run", TRUST, *asked) == "abcd\nabc\n"


def test_a_label_that_the_model_does_not_take_is_named_in_the_plan(home, command):
    words = *table_words("amount"), "task=from_model", f"model._target_={PARTS}.Autoencoder"
    assert "forward does not take: target" in command(*words, "mode=check")
