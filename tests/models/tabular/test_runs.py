import csv
import random

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.injection import inject
from tests.launcher import fit
from tests.support import events, shared, summary, weights
from trainer.cli import main

SMALL = ("model.width=16", "model.trees=30", "threads=1", "sink.compile=false")


@pytest.fixture(scope="module")
def orders(tmp_path_factory):
    """An order is late if its weight is in a band, or its note says so. Some weights are wild."""
    rng, path = random.Random(0), tmp_path_factory.mktemp("orders") / "orders.csv"
    filler = ["box", "parcel", "door", "please", "leave", "neighbour", "ring", "twice", "gate"]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["weight", "depot", "note", "late"])
        for row in range(600):
            weight, abroad = rng.uniform(0, 10), rng.random() < 0.3
            note = " ".join([*rng.sample(filler, 4), "customs" if abroad else "local"])
            late = "yes" if abroad or 4 < weight < 7 else "no"
            writer.writerow([1e12 if row % 300 == 7 else weight, rng.choice("abc"), note, late])
    return f"data.path={path}", "data.label=late", *SMALL


@pytest.fixture(scope="module")
def run(orders, tmp_path_factory):
    run = tmp_path_factory.mktemp("runs") / "whole"
    fit(run, *orders, "steps=120")
    return run


def test_it_learns_from_numbers_and_words_despite_outliers(run):
    # Either column alone gives about 0.8.
    assert summary(run)["metrics"]["valid/accuracy"] > 0.93


def test_a_new_group_does_not_get_the_label_of_another_with_equal_rows(tmp_path):
    rng, lines = random.Random(0), ["patient,ward,stage,sick"]
    for patient in range(150):
        lines += [f"p{patient},{rng.choice('abcdefgh')},{rng.randrange(8)},{rng.choice('ny')}"] * 5
    (tmp_path / "visits.csv").write_text("\n".join(lines))
    keys = "data.path=visits.csv", "data.label=sick", "data.group=patient", "data.test=0.3"
    fit(tmp_path / "run", *keys, *SMALL, "steps=5")
    assert summary(tmp_path / "run")["metrics"]["test/loss"] < 0.75  # a coin's is 0.69


def test_a_resumed_run_has_the_same_bits(orders, run, tmp_path):
    fit(tmp_path / "parts", *orders, "steps=53", "eval_every=7")
    fit(tmp_path / "parts", "steps=120")
    assert weights(tmp_path / "parts") == weights(run)


def test_two_workers_of_which_one_is_killed_have_the_bits_of_two_undisturbed(orders, tmp_path):
    keys = *orders, "steps=30", "parallel.workers=2", "eval_every=4"
    fit(tmp_path / "calm", *keys)
    fit(tmp_path / "hit", *keys, inject(("kill", 12, 1)))
    assert events(tmp_path / "hit", "recovered")
    assert weights(tmp_path / "hit") == weights(tmp_path / "calm")


def test_onnx_predicts_the_same(run, tmp_path):
    pytest.importorskip("onnxruntime")
    new, graph = tmp_path / "new.csv", tmp_path / "model.onnx"
    new.write_text("note,weight,depot\nlocal box,5.5,a\nlocal door,1,b\ncustoms gate,1,c\n")

    def predict(output, *words):
        words = ["mode=predict", f"run_dir={run}", f"input={new}", f"output={output}", *words]
        assert main.run(words) == 0
        with output.open(newline="") as file:
            return np.array([float(row["probability_yes"]) for row in csv.DictReader(file)])

    assert main.run(["mode=export", f"run_dir={run}", f"output={graph}"]) == 0
    own = predict(tmp_path / "own.csv")
    assert (own > 0.5).tolist() == [True, False, True]
    assert predict(tmp_path / "onnx.csv", f"weights={graph}") == pytest.approx(own, abs=1e-4)


def test_a_warm_start_grows_its_own_trees(orders, run, tmp_path):
    keys = f"model.init_from={run}", "model.trees=5", "steps=1", "optimizer.lr=1e-9"
    fit(tmp_path / "warm", *orders[:2], *keys)
    then, now = (load_file(each / "model.safetensors") for each in (run, tmp_path / "warm"))
    assert now["fitted.trees.columns"].shape[-1] == 5
    for name in ("columns.relevance", "ensemble.layers.0.weight"):
        assert now[name] == pytest.approx(then[name], abs=1e-6)


@pytest.mark.slow
def test_penguins_need_no_settings(tmp_path):
    fit(tmp_path / "run", f"data.path={shared('data/penguins.csv')}", "data.label=species")
    assert summary(tmp_path / "run")["metrics"]["valid/accuracy"] >= 0.97
