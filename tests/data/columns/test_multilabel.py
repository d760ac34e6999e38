"""Labels of several classes, from the file to the predictions."""

import csv
import json
import random

import pytest

from tests import launcher, support
from tests.data.tables import load, refusal, write
from trainer.cli import main
from trainer.signature import TARGET

CLASSES = ["big", "red", "very old"]
TARGETS = [[1, 0, 1], [0, 0, 0], [0, 1, 0], [1, 1, 1]]
LISTS = [[name for name, flag in zip(CLASSES, row, strict=True) if flag] for row in TARGETS]
FLAGS = dict(zip(CLASSES, map(list, zip(*TARGETS, strict=True)), strict=True))
X = {"x": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("content", "label", "task"),
    [
        (X | FLAGS, CLASSES, "auto"),
        (X | FLAGS | {"red": ["no", "No", "yes", "TRUE"]}, CLASSES, "multilabel"),
        (X | {"kind": [";".join(names) for names in LISTS]}, "kind", "multilabel"),
        (X | {"kind": ["big, very old", "", "red", "very old,red, big,big"]}, "kind", "multilabel"),
        (X | {"kind": [str(names) for names in LISTS]}, "kind", "auto"),
        ("\n".join(json.dumps({"x": 1, "kind": names}) for names in LISTS), "kind", "auto"),
    ],
)
def test_every_form_gives_the_same_targets(tmp_path, content, label, task):
    dataset = load(tmp_path, content, label, task, valid=0.0)
    assert (dataset.label_kind, dataset.preprocessing.classes) == ("multilabel", CLASSES)
    assert dataset.train.arrays[TARGET].tolist() == TARGETS
    assert dataset.preprocessing.class_counts == [2, 2, 2]


def test_what_only_looks_like_lists_stays_classes(tmp_path):
    ranges = load(tmp_path, X | {"kind": ["[0, 5]", "[6, 9]"] * 2}, valid=0.0)
    assert ranges.preprocessing.classes == ["[0, 5]", "[6, 9]"]
    joined = load(tmp_path, X | {"kind": ["a;b", "a"] * 2}, valid=0.0)
    assert "set task=multilabel" in joined.notices[0]


def test_rows_without_any_label_are_skipped_and_half_labelled_ones_refused(tmp_path):
    blank = {name: [*flags[:3], ""] for name, flags in FLAGS.items()}
    dataset = load(tmp_path, X | blank, CLASSES, valid=0.0)
    assert dataset.train.arrays[TARGET].tolist() == TARGETS[:3]
    assert "1 row without a label" in dataset.notices[0]
    faulty = X | FLAGS | {"big": blank["big"], "red": [0, 2, 1, 1]}
    reasons = refusal(tmp_path, faulty, label=CLASSES, task="multilabel")
    assert list(reasons) == ['table.csv, line 5, column "big"', 'table.csv, line 3, column "red"']


def test_labels_that_do_not_fit_are_refused(tmp_path):
    assert (
        "one label" in refusal(tmp_path, X | FLAGS, label=CLASSES, task="regression")["data.label"]
    )
    valid = str(write(tmp_path, {"x": [1], "kind": ["a;z"]}, "valid.csv"))
    reasons = refusal(tmp_path, X | {"kind": ["a;b", "a"] * 2}, task="multilabel", valid=valid)
    assert "training data lacks" in reasons['valid.csv, line 2, column "kind"']


def test_a_weighted_run_learns_resumes_exactly_and_predicts(tmp_path, monkeypatch):
    draw = random.Random(0)
    rows = [["shop", "day", "paid", "late", "Is Paid"]]
    for at in range(200):
        month, paid = draw.choice([1, 2, 11, 12]), draw.random() < 0.3
        rows.append([at // 5, f"2024-{month}-15", ["no", "yes"][paid], int(month > 6), int(paid)])
    write(tmp_path, rows)
    options = ["data.path=table.csv", "data.label=[late,Is Paid]", "task.class_weights=balanced"]
    options += ["data.group=shop", "data.folds=4", "data.fold=1", "model=mlp", "schedule=constant"]
    options += ["optimizer.lr=0.01", "threads=1", "sink.compile=false"]
    launcher.train(*options, "steps=60", "run_dir=whole", cwd=tmp_path)
    launcher.train(*options, "steps=25", "run_dir=resumed", cwd=tmp_path)
    launcher.train("steps=60", "run_dir=resumed", cwd=tmp_path)
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()
    assert support.summary(tmp_path / "whole")["metrics"]["valid/accuracy"] == 1

    monkeypatch.chdir(tmp_path)
    assert main.run(["mode=predict", "run_dir=whole", "input=table.csv", "output=out.csv"]) == 0
    header, *predicted = csv.reader((tmp_path / "out.csv").read_text().splitlines())
    assert header == ["shop", "prediction", "probability_late", "probability_Is Paid"]
    for (*_, late, paid), (_, names, *probabilities) in zip(rows[1:], predicted, strict=True):
        assert names == ";".join(["late"] * late + ["Is Paid"] * paid)
        assert [round(float(text)) for text in probabilities] == [late, paid]
