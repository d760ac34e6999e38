"""Weights, ids, array targets, folds of text and data with no label, through the command."""

import csv
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.data.tables import write
from tests.launcher import train

MODELS = """
from torch import nn

class Tagger(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.table = nn.Embedding(7, num_classes)

    def forward(self, ids):
        return self.table(ids % 7)

class Autoencoder(nn.Module):
    def __init__(self, in_features):
        super().__init__()
        self.layer = nn.Linear(in_features, in_features)

    def forward(self, rows):
        rebuilt = self.layer(rows)
        return {"loss": (rebuilt - rows).square().mean(dim=1), "rebuilt": rebuilt}
"""
SETTINGS = ["device=cpu", "sink.compile=false"]
DRAW = np.random.default_rng(0)


@pytest.fixture
def run(tmp_path):
    (tmp_path / "own_models.py").write_text(MODELS)

    def command(words, status=0):
        return train(
            *words.split(),
            "run_dir=run",
            *([] if words.startswith("mode") else SETTINGS),
            cwd=tmp_path,
            status=status,
        )

    return command


def scores(run, folder, words=""):
    run(f"mode=eval output=scores.json trust_code=true {words}")
    return json.loads((folder / "scores.json").read_text())


def test_rows_of_weight_zero_are_neither_learnt_nor_scored(run, tmp_path):
    x, real = DRAW.normal(size=300), np.arange(300) % 3 == 0
    write(tmp_path, {"x": x, "y": (x > 0) == real, "w": real.astype(int)})
    run("data.path=table.csv data.label=y data.weight=w model=mlp steps=60 optimizer.lr=0.02")
    assert scores(run, tmp_path)["valid/accuracy"] > 0.9


def test_large_ids_reach_a_model_that_gives_a_class_for_each(run, tmp_path):
    ids = 2**40 + DRAW.integers(1000, size=(80, 5))
    np.savez(tmp_path / "a.npz", x=ids, y=np.where(ids % 10 == 0, -1, ids % 7 % 3))
    run(
        "data.path=a.npz data.normalize=false model._target_=own_models.Tagger "
        "steps=40 optimizer.lr=0.2"
    )
    assert scores(run, tmp_path)["valid/accuracy"] == 1


def test_a_table_with_no_label_trains_a_model_that_has_its_own_loss(run, tmp_path):
    write(tmp_path, {"a": DRAW.normal(size=60), "b": DRAW.normal(size=60)})
    words = "data.path=table.csv task=from_model steps=60 optimizer.lr=0.05"
    assert "label" in run(words, status=2).stderr
    run(f"{words} model._target_=own_models.Autoencoder")
    assert scores(run, tmp_path, "input=table.csv")["input/loss"] < 0.05
    run("mode=predict input=table.csv output=p.csv trust_code=true")
    with (tmp_path / "p.csv").open() as file:
        assert len([row["rebuilt_1"] for row in csv.DictReader(file)]) == 60


def test_a_language_model_resumes_exactly_on_a_middle_fold(run, tmp_path):
    write(tmp_path, "".join(f"line {at} of the story\n" for at in range(60)), "story.txt")
    words = "data.path=story.txt data.context=8 data.folds=3 data.fold=1 model.layers=1 "
    words += "model.width=16 model.heads=2 schedule=constant eval_every=3"
    run(f"{words} steps=3")
    run("steps=6")
    train(*words.split(), "steps=6", "run_dir=whole", *SETTINGS, cwd=tmp_path)
    resumed, whole = (load_file(tmp_path / name / "model.safetensors") for name in ("run", "whole"))
    assert all(np.array_equal(resumed[name], whole[name]) for name in whole)
