"""What each release stored still opens, keeps its examples, predicts as it did and trains on.

Numbers are compared closely and not bit for bit, as the runs were stored on another machine.
"""

import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.launcher import train
from tests.released.runs import MORE_STEPS, RUNS, examples_of
from tests.support import events

pytestmark = pytest.mark.parametrize("name", RUNS)


def use(mode, name, *words, home):
    return train(f"mode={mode}", f"run_dir=runs/{name}", *RUNS[name].trust, *words, cwd=home)


def cells(path):
    def value(text):
        try:
            return float(text)
        except ValueError:
            return text

    with path.open(newline="") as file:
        return [value(text) for row in csv.reader(file) for text in row]


def test_it_opens_whole(home, name, tmp_path):
    key = ["checkpoint.key_file=key"] * (name == "encrypted")
    train("mode=inspect", f"input=runs/{name}", *key, cwd=home)
    train("mode=report", f"run_dir=runs/{name}", f"output={tmp_path}/page.html", cwd=home)
    assert "<html" in (tmp_path / "page.html").read_text()


def test_it_keeps_its_digests_splits_and_batches(home, name, monkeypatch):
    monkeypatch.chdir(home)
    expected = json.loads((home / "expected" / name / "examples.json").read_text())
    assert examples_of(name, home) == expected


def test_it_predicts_and_scores_as_it_did(home, name, tmp_path):
    expected = home / "expected" / name
    use("predict", name, *RUNS[name].question.split(), f"output={tmp_path}/p.csv", home=home)
    assert cells(tmp_path / "p.csv") == pytest.approx(cells(expected / "predictions.csv"), abs=1e-4)

    # The `f1` of 0.1.0 was the macro mean for two classes too.
    macro = ["task.metrics=[accuracy,f1,f1_macro]"] * (name == "tabular")
    use("eval", name, *macro, f"output={tmp_path}/scores.json", home=home)
    then, now = (json.loads((at / "scores.json").read_text()) for at in (expected, tmp_path))
    if macro:
        then["valid/f1_macro"] = then.pop("valid/f1")
    assert {metric: now[metric] for metric in then} == pytest.approx(then, rel=1e-4, abs=1e-6)


def test_it_trains_on_as_it_did(home, name, tmp_path):
    run_dir = shutil.copytree(home / "runs" / name, home / "runs" / f"{name}-longer")
    saved_step = json.loads((run_dir / "summary.json").read_text())["saved_step"]
    again = [f"run_dir={run_dir}", *RUNS[name].trust]
    train(*again, f"steps={MORE_STEPS}", "time_limit=null", "device=cpu", cwd=home)
    assert [row["step"] for row in events(run_dir, "resumed")] == [saved_step]

    train("mode=export", *again, f"output={tmp_path}/on.safetensors", cwd=home)
    expected = load_file(home / "expected" / name / "trained-on.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "on.safetensors"), expected, rtol=0, atol=1e-4)
