"""A graph that encodes a table's columns itself."""

import json

import numpy as np
import pytest

from tests.launcher import train
from tests.tasks.making import QUICK, numbers, read_csv

onnxruntime = pytest.importorskip("onnxruntime")


def write_rows(path, count, seed, new=()):
    chance, lines = np.random.default_rng(seed), ["size,income,colour,paid,shop,y"]
    for _ in range(count):
        size = chance.choice([f"{chance.normal():.2f}", "", "-9999"], p=[0.9, 0.05, 0.05])
        income = chance.choice([0, 1e3, 1e6], p=[0.5, 0.45, 0.05]) + chance.random()
        colour = chance.choice(["Red", "Green", "Blue", "?", *new])
        paid, shop = chance.choice(["yes", "no"]), f"s{chance.integers(20 + len(new))}"
        lines.append(f"{size},{income:.3f},{colour},{paid},{shop},{chance.normal():.3f}")
    path.write_text("\n".join(lines) + "\n")


def test_it_gives_the_predictions_of_the_run_from_raw_columns(tmp_path):
    write_rows(tmp_path / "t.csv", 300, 0)
    write_rows(tmp_path / "new.csv", 60, 1, new=["RED", "Mauve"])
    words = "data.path=t.csv", "data.label=y", "data.columns.shop=embedding", "model=mlp"
    train(*words, *QUICK, "steps=20", "run_dir=run", cwd=tmp_path)
    train("mode=predict", "run_dir=run", "input=new.csv", "output=out.csv", cwd=tmp_path)
    train("mode=export", "run_dir=run", "output=a.onnx", "export.preprocess=true", cwd=tmp_path)
    train("mode=export", "run_dir=run", "output=a.json", cwd=tmp_path)
    fitted = (tmp_path / "a.json").read_text()
    assert '"knots": [' in fitted

    cells = read_csv(tmp_path / "new.csv")
    columns = {name: numbers([x or "nan" for x in cells[name]]) for name in ("size", "income")}
    columns["paid"] = numbers([cell == "yes" for cell in cells["paid"]])
    columns |= {name: np.array(cells[name], object) for name in ("colour", "shop")}
    (outputs,) = onnxruntime.InferenceSession(tmp_path / "a.onnx").run(None, columns)
    label = json.loads(fitted)["label"]
    expected = numbers(read_csv(tmp_path / "out.csv")["prediction"])
    np.testing.assert_allclose(outputs[:, 0] * label["scale"] + label["mean"], expected, atol=1e-5)

    refusal = train("mode=predict", "weights=a.onnx", "input=new.csv", cwd=tmp_path, status=2)
    assert "export.preprocess" in refusal.stderr
