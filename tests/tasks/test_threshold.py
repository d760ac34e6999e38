"""`task.threshold`: how it is chosen, and that everything goes by it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics as reference

from tests.launcher import train
from tests.support import summary
from tests.tasks.making import QUICK, measure, numbers, read_csv, task_of
from trainer.errors import InputError
from trainer.schema.task import ObjectiveSpec

SCORES = {
    "f1": reference.f1_score,
    "mcc": reference.matthews_corrcoef,
    "accuracy": reference.accuracy_score,
    "balanced_accuracy": reference.balanced_accuracy_score,
    "f1_macro": lambda *pair, **options: reference.f1_score(*pair, average="macro", **options),
}


def choosing(kind, name, classes=("a", "b"), **options):
    task = task_of(kind, classes, threshold="auto", **{"metrics": [name]} | options)
    return task.choosing_by(ObjectiveSpec(metric=f"valid/{name}"))


def two_classes(margins):
    return torch.tensor(np.c_[0 * margins, margins])


@pytest.mark.parametrize("name", SCORES)
@pytest.mark.parametrize("positive", [0, 1])
def test_the_best_of_all_thresholds_is_chosen(name, positive):
    chance = np.random.default_rng(positive)
    is_positive, weights = chance.random(60) < 0.25, chance.integers(4, size=60) / 2
    odds = (chance.normal(size=60) + is_positive - 2).round(1)  # with ties
    task = choosing("classification", name, positive_class="ab"[positive])
    true = torch.tensor(is_positive if positive else ~is_positive).long()
    logits = two_classes(odds if positive else -odds)
    chosen = measure(task, logits, true, weights=torch.tensor(weights))
    later = measure(task.after_validation(chosen), logits, true, weights=torch.tensor(weights))

    def score(cut):
        return SCORES[name](is_positive, odds > cut, sample_weight=weights)

    assert later == {"loss": chosen["loss"], name: pytest.approx(max(map(score, [-9, *set(odds)])))}
    assert later[name] == pytest.approx(score(-np.log(1 / chosen["threshold"] - 1)))


def test_a_validation_score_gains_nothing_from_the_choice():
    held_out, on_the_same = [], []
    for seed in range(60):
        chance, task = np.random.default_rng(seed), choosing("classification", "accuracy")
        noise = two_classes(chance.normal(size=30)), torch.tensor(chance.integers(2, size=30))
        held_out.append((found := measure(task, *noise))["accuracy"])
        on_the_same.append(measure(task.after_validation(found), *noise)["accuracy"])
    assert np.mean(on_the_same) > 0.58
    assert np.mean(held_out) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("name", ["f1_micro", "hamming", "jaccard_score"])
def test_multilabel_gets_one_threshold_for_all_classes(name):
    chance = np.random.default_rng(0)
    true = torch.tensor(chance.random((40, 3)) < 0.3).long()
    logits = torch.tensor(chance.random((40, 3))) + 1.5 * true - 4  # apart, far below even odds
    own = {"target": f"sklearn.metrics.{name}", "args": {"average": "micro"}}
    task = choosing("multilabel", name, "abc", metrics=[own if "score" in name else name])
    found = measure(task, logits, true)
    assert (
        logits[true == 0].max() < torch.tensor(found["threshold"]).logit() < logits[true == 1].min()
    )
    assert found[name] == (name != "hamming")
    answers = task.after_validation(found).decode(logits)["prediction"]
    assert answers == [";".join(np.array([*"abc"])[row]) for row in true.bool().numpy()]


@pytest.mark.parametrize("size", [1, 3])
def test_a_tiny_validation_set_of_one_class_still_gives_a_threshold(size):
    task = choosing("classification", "f1")
    assert (
        0
        < measure(task, two_classes(np.full(size, 99.0)), torch.zeros(size).long())["threshold"]
        < 1
    )


def test_where_it_cannot_apply_it_is_refused():
    for kind, classes in ("classification", "abc"), ("regression", ()):
        with pytest.raises(InputError, match=r"task\.threshold: It is for exactly two"):
            task_of(kind, classes, threshold=0.3)
    for name in "loss", "auc":
        with pytest.raises(InputError, match="does not depend on a threshold"):
            choosing("classification", name)


def write_rare(path, seed):
    chance = np.random.default_rng(seed)
    x = chance.normal(size=200).round(3)
    kinds = np.where(x + chance.normal(size=200) > 1.4, "fraud", "usual")
    path.write_text("x,kind\n" + "".join(f"{a},{b}\n" for a, b in zip(x, kinds, strict=True)))
    return kinds


def test_tests_predictions_and_exports_go_by_the_stored_threshold(home, command):
    write_rare(home / "train.csv", 0)
    true = write_rare(home / "test.csv", 1)
    words = "data.path=train.csv", "data.label=kind", "data.test=test.csv", "data.fold=all"
    auto = "task.threshold=auto", "objective.metric=valid/f1", "task.positive_class=fraud"
    length = "model=mlp", "model.hidden=[4]", "optimizer.lr=0.03", "steps=40", "run_dir=run"
    assert "each fifth" in train(*words, *auto, *length, *QUICK, cwd=home).stdout
    found = summary(home / "run")
    threshold, metrics = found["threshold"], found["metrics"]
    assert abs(threshold - 0.5) > 0.05
    command("mode=eval", "run_dir=run", "output=scores.json")
    assert json.loads(Path("scores.json").read_text()) == metrics

    def predicted(*words, at=threshold):
        command("mode=predict", "input=test.csv", "output=out.csv", *words)
        table = read_csv("out.csv")
        says_fraud = np.array(table["prediction"]) == "fraud"
        assert says_fraud.tolist() == (numbers(table["probability_fraud"]) > at).tolist()
        return says_fraud

    predicted("run_dir=run", "weights=last")  # chosen again, for the same weights
    Path("train.csv").unlink()
    assert metrics["test/f1"] == pytest.approx(
        reference.f1_score(true == "fraud", predicted("run_dir=run"))
    )
    assert (
        predicted("run_dir=run", "task.threshold=0.01", at=0.01).sum()
        > predicted("run_dir=run").sum()
    )
    refusal = command("mode=predict", "input=test.csv", "run_dir=run", "weights=last", status=2)
    assert "No threshold is stored" in refusal
    command("mode=export", "run_dir=run", "output=model.onnx")
    predicted("weights=model.onnx")
