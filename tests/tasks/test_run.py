"""An opened run answers records as it does a file, and its ONNX file answers as it does."""

import csv
from pathlib import Path

import numpy as np
import pytest

from tests.launcher import train
from tests.tasks.making import QUICK, numbers, read_csv, table_words
from trainer.config.request import load_request
from trainer.data.formats.tables.records import columns_of
from trainer.errors import InputError
from trainer.inference.opening import open_run
from trainer.inference.predictor import Predictor


def fit(home, *words):
    train(*words, *QUICK, "model=mlp", "steps=8", "run_dir=run", cwd=home)


def test_records_get_the_answers_of_a_file(home, command):
    fit(home, *table_words("kind"))
    command("mode=predict", "run_dir=run", "input=valid.csv", "output=out.csv")
    written = read_csv("out.csv")
    with Path("valid.csv").open(newline="") as file:
        records = [{name: float(row[name]) for name in "cab"} for row in csv.DictReader(file)]
    with open_run(load_request(["mode=predict", "run_dir=run", "input=valid.csv"])) as run:
        predict = Predictor(run).predict
        for _, found in (predict(columns_of(records), []), predict(Path("valid.csv"), [])):
            assert found["prediction"] == written["prediction"]
            expected = numbers(written["probability_bee"])
            np.testing.assert_allclose(found["probability_bee"], expected, rtol=1e-6)
        # A key that only a later record has is not lost, and one that is left out is missing.
        _, partial = predict(columns_of([{"a": 1, "b": 2}, records[0]]), notices := [])
        assert partial["probability_bee"][1] == pytest.approx(expected[0], rel=1e-5)
        assert "missing" in notices[0]
        with pytest.raises(InputError, match="lacks: b"):
            predict({"a": [1], "c": [2]}, [])


def test_a_graph_without_its_run_still_knows_that_its_outputs_are_log_rates(home, command):
    loss = "task.loss._target_=torch.nn.PoissonNLLLoss"
    fit(home, *table_words("visits"), "task=regression", loss)
    command("mode=export", "run_dir=run", "output=model.onnx")
    for name, source in {"own": "run_dir=run", "exported": "weights=model.onnx"}.items():
        command("mode=predict", source, "input=valid.csv", f"output={name}.npz")
    own, exported = (np.load(f"{name}.npz")["prediction"] for name in ("own", "exported"))
    np.testing.assert_allclose(exported, own, rtol=1e-5)

    # The file's word is no reason to import code.
    scoring = "mode=eval", "weights=model.onnx", "input=valid.csv"
    assert loss in command(*scoring, status=2)
    assert "input/mae" in command(*scoring, loss)
