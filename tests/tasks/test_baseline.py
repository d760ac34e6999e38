"""Each final score has the trivial predictor's beside it."""

import math
import re
from collections import Counter

import numpy as np
import pytest

from tests.launcher import train
from tests.support import summary
from tests.tasks.making import task_of
from trainer.signature import TARGET, WEIGHT
from trainer.tasks.baseline import baseline

QUICK = ("run_dir=run", "threads=1", "sink.compile=false", "device=cpu")
VERDICT = "little or no better than the baseline"


def fit(home, trained, held_out, *words, informative=False):
    """On a table of these labels. Returns what was printed, and the summary."""
    chance = np.random.default_rng(0)
    for name, labels in {"train": trained, "valid": held_out}.items():
        inputs = chance.normal(size=len(labels)) * 0.1 + [informative * len(y) for y in labels]
        lines = (f"{x:.5f},{y}\n" for x, y in zip(inputs, labels, strict=True))
        (home / f"{name}.csv").write_text("x,y\n" + "".join(lines))
    data = ("data.path=train.csv", "data.valid=valid.csv", "data.label=y", "model=mlp")
    return train(*data, *QUICK, *words, cwd=home).stdout, summary(home / "run")


FRAUD = ["fraud"] * 6 + ["ok"] * 194, ["fraud"] * 5 + ["ok"] * 95


def test_a_run_that_finds_no_fraud_says_so_everywhere(tmp_path):
    said, ended = fit(tmp_path, *FRAUD, "epochs=10")
    baseline = ended["baseline"]
    assert baseline["metrics"] == pytest.approx(
        {
            "valid/loss": -0.05 * math.log(0.03) - 0.95 * math.log(0.97),
            "valid/accuracy": 0.95,
            "valid/balanced_accuracy": 0.5,
            "valid/recall": 0,
            "valid/f1": 0,
            "valid/average_precision": 0.05,
        }
    )
    assert (ended["positive_class"], ended["metrics"]["valid/recall"]) == ("fraud", 0)
    assert {"valid/accuracy", "valid/recall"} <= set(baseline["not_beaten"])

    scored = train("mode=eval", "run_dir=run", "input=valid.csv", cwd=tmp_path).stdout
    again = train("run_dir=run", cwd=tmp_path).stdout
    for text in (said, scored, again):
        assert re.search(r"/accuracy +0.95 +baseline 0.95\n", text)
        assert VERDICT in text
        assert 'positive class is "fraud"' in text
    page = (tmp_path / "run/report.html").read_text()
    assert all(words in page for words in (VERDICT, "baseline 0.95", "positive class"))


@pytest.mark.parametrize("positive", ["fraud", "ok"])
def test_a_run_that_learns_is_not_told_otherwise(tmp_path, positive):
    words = "epochs=20", "optimizer.lr=0.01", f"task.positive_class={positive}"
    said, ended = fit(tmp_path, *FRAUD, *words, informative=True)
    assert (ended["metrics"]["valid/f1"], ended["baseline"]["not_beaten"]) == (1, [])
    assert ended["baseline"]["metrics"]["valid/recall"] == (positive == "ok")
    assert VERDICT not in said


def test_a_run_with_a_key_names_no_class(tmp_path):
    (tmp_path / "key").write_text("ab" * 32)
    said, ended = fit(tmp_path, *FRAUD, "epochs=1", "checkpoint.key_file=key")
    assert ended["baseline"]["metrics"]["valid/accuracy"] == 0.95
    assert "fraud" not in said + str(ended)


def test_the_baseline_of_a_weighted_loss_is_its_best_constant(tmp_path):
    _, ended = fit(tmp_path, FRAUD[0], FRAUD[0], "epochs=1", "task.class_weights=balanced")
    scores = ended["baseline"]["metrics"]
    assert (scores["valid/loss"], scores["valid/accuracy"]) == pytest.approx((math.log(2), 0.97))


def test_a_number_is_compared_with_the_training_mean(tmp_path):
    trained, held_out = np.linspace(0, 10, 40), np.linspace(3, 9, 20)
    said, ended = fit(tmp_path, *([f"{y}" for y in ys] for ys in (trained, held_out)), "epochs=1")
    errors, scores = held_out - trained.mean(), ended["baseline"]["metrics"]
    assert scores["valid/mae"] == pytest.approx(np.abs(errors).mean())
    assert scores["valid/r2"] == pytest.approx(1 - (errors**2).mean() / held_out.var())
    assert "always answers the mean" in said


def test_the_mean_explains_exactly_nothing_of_the_rows_that_gave_it():
    task = task_of("regression", examples=50)
    for seed in range(20):
        labels = np.random.default_rng(seed).normal(size=50)
        splits = {
            "valid": {TARGET: (labels - labels.mean()).astype(np.float32), WEIGHT: np.ones(50)}
        }
        found = baseline(task, splits, {"valid/loss": 0.5, "valid/r2": 0.5})
        assert str(found["baseline"]["metrics"]["valid/r2"]) == "0.0"


def test_multilabel_is_compared_with_the_classes_that_most_examples_have(tmp_path):
    trained, held_out = ["a", "a", "a;b", "c"] * 10, ["a", "a;b", "b", "c;a"] * 5
    _, ended = fit(tmp_path, trained, held_out, "epochs=1", "task=multilabel")
    scores = ended["baseline"]["metrics"]
    assert (scores["valid/accuracy"], scores["valid/f1_micro"]) == pytest.approx((0.25, 0.6))


def test_a_language_model_is_compared_with_the_frequencies_of_tokens(tmp_path):
    trained, held_out = "aaab aac\n" * 50, "abc aa\n" * 11
    (tmp_path / "train.txt").write_text(trained)
    (tmp_path / "valid.txt").write_text(held_out)
    model = "model={type:gpt,layers:1,width:8,heads:1}", "data.context=8"
    train("data.path=train.txt", "data.valid=valid.txt", *model, *QUICK, "steps=1", cwd=tmp_path)
    counts = Counter(trained[1:])
    loss = np.mean([-math.log(counts[token] / counts.total()) for token in held_out[1:]])
    scores = summary(tmp_path / "run")["baseline"]["metrics"]
    assert scores["valid/loss"] == pytest.approx(loss, rel=1e-3)

    (tmp_path / "train.txt").unlink()
    said = train("mode=eval", "run_dir=run", "input=valid.txt", cwd=tmp_path).stdout
    assert f"baseline {scores['valid/perplexity']:.6g}" in said
