"""`mode=eval` and `mode=predict`, on runs that the real command trained."""

import csv
import io
import json
import random
import shutil

import pytest

from tests import launcher, support
from tests.data.tables import write
from trainer.cli import main

HEADER = ["ref", "size", "colour", "kind", "price"]


def make_rows(count, seed):
    draw, rows = random.Random(seed), []
    for at in range(count):
        size, colour = draw.choice([-1, 1]) * draw.uniform(1, 3), draw.choice(["red", "blue"])
        kind, price = "Très grand" if size > 0 else "petit", 5000 + 300 * size
        rows.append([f"{at:04}", round(size, 3), colour, kind, round(price + 200 * len(colour), 2)])
    return rows


NEW = make_rows(50, seed=1)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write(folder, [HEADER, *make_rows(300, seed=0)])
    for label, other in [("kind", "price"), ("price", "kind")]:
        data = ["data.path=table.csv", f"data.label={label}", f"data.ignore=[ref,{other}]"]
        options = ["data.test=0.1", "epochs=15", "optimizer.lr=0.01", "schedule=cosine"]
        launcher.train(*data, *options, f"run_dir={label}", cwd=folder)
    return folder


@pytest.fixture
def train(trained, tmp_path, monkeypatch, capsys):
    """Runs a command beside moved copies of the runs, and returns what it printed."""
    for label in ("kind", "price"):
        shutil.copytree(trained / label, tmp_path / label)
    write(tmp_path, [HEADER, *NEW], "new.csv")
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        returned, printed = main.run(words), capsys.readouterr()
        assert returned == status, printed.err
        return printed

    return run


def read_rows(text, **dialect):
    return list(csv.DictReader(io.StringIO(text), **dialect))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("run", ["kind", "price"])
def test_eval_repeats_the_runs_own_scores_and_changes_nothing(train, tmp_path, run):
    before = contents(tmp_path / run)
    printed = train("mode=eval", f"run_dir={run}", "output=scores/all.json")
    scores = json.loads((tmp_path / "scores/all.json").read_text())
    recorded = support.summary(tmp_path / run)["metrics"]
    assert {"valid/loss", "test/loss"} < set(scores)
    assert scores == pytest.approx({name: recorded[name] for name in scores})
    assert all(name in printed.out for name in scores)
    assert contents(tmp_path / run) == before


def test_eval_scores_a_file_with_other_metrics(train):
    printed = train("mode=eval", "run_dir=kind", "input=new.csv", "task.metrics=[confusion_matrix]")
    large = sum(row[3] == "Très grand" for row in NEW)
    assert [line.split() for line in printed.out.splitlines()[-2:]] == [
        ["Très", "grand", str(large), "0"],
        ["petit", "0", str(len(NEW) - large)],
    ]


def test_classes_are_predicted_from_the_run_directory_alone(train, trained, tmp_path):
    rows = [[colour, ref, size] for ref, size, colour, *_ in [HEADER, *NEW]]
    rows[1][0] = "green"
    write(tmp_path, rows, "new.csv")
    table = trained / "table.csv"
    hidden = table.rename(trained / "hidden.csv")
    try:
        printed = train("mode=predict", "run_dir=kind", "input=new.csv", "output=out.tsv")
    finally:
        hidden.rename(table)
    predictions = read_rows((tmp_path / "out.tsv").read_text("utf-8"), delimiter="\t")
    assert [(row["ref"], row["prediction"]) for row in predictions] == [(r[0], r[3]) for r in NEW]
    for row in predictions:
        assert float(row[f"probability_{row['prediction']}"]) > 0.5
        assert sum(map(float, list(row.values())[2:])) == pytest.approx(1)
    assert '"green", line 2' in printed.err


def test_numbers_go_to_standard_output_in_the_labels_units(train):
    predictions = read_rows(train("mode=predict", "run_dir=price", "input=new.csv").out)
    assert list(predictions[0]) == ["ref", "kind", "prediction"]
    prices = [float(row["prediction"]) for row in predictions]
    assert prices == pytest.approx([row[4] for row in NEW], abs=100)


def test_an_exported_graph_predicts_without_the_run(train, tmp_path):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    train("mode=export", "run_dir=kind", "output=model.onnx")
    shutil.rmtree(tmp_path / "kind")
    predictions = read_rows(train("mode=predict", "weights=model.onnx", "input=new.csv").out)
    assert [row["prediction"] for row in predictions] == [row[3] for row in NEW]
    assert "input=FILE" in train("mode=eval", "weights=model.onnx", status=2).err


@pytest.mark.parametrize(
    "output",
    ["new.csv", "link.csv", "kind", "kind/config.yaml", "kind/checkpoints/x.csv", "out.xlsx"],
)
def test_an_output_that_would_do_harm_is_refused(train, tmp_path, output):
    (tmp_path / "link.csv").symlink_to("new.csv")
    before = contents(tmp_path)
    printed = train("mode=predict", "run_dir=kind", "input=new.csv", f"output={output}", status=2)
    assert "output" in printed.err
    assert contents(tmp_path) == before


def test_bad_input_leaves_earlier_predictions(train, tmp_path):
    earlier = write(tmp_path, "earlier", "out.csv")
    write(tmp_path, [["sise", "colour"], [1, "red"]], "new.csv")
    printed = train("mode=predict", "run_dir=kind", "input=new.csv", "output=out.csv", status=2)
    assert 'lacks: size. Did you mean "sise"?' in printed.err
    assert earlier.read_text() == "earlier"
