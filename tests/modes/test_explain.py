"""What follows a run on a table: importances, out-of-fold predictions, and the worst errors."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss

from tests.launcher import fit
from tests.report.pages import Page
from tests.support import summary
from tests.tasks.making import QUICK, numbers, read_csv
from trainer.cli import main
from trainer.config.request import load_request
from trainer.inference.opening import open_run
from trainer.inference.predictor import Predictor

MATTER = {"slope", "=step", "town"}
NAMES = ["noise0", "slope", "colour", "=step", "noise1", "town", "noise2", "noise3"]


def write_table(path, rows, seed):
    chance = np.random.default_rng(seed)
    columns = {name: chance.normal(size=rows).round(3) for name in NAMES}
    columns |= {name: chance.choice([*"pqr"], rows) for name in ("colour", "town")}
    odds = 2 * columns["slope"] + 4 * (columns["=step"] > 0) - 3 * (columns["town"] == "p") - 1
    columns["kind"] = np.where(chance.logistic(size=rows) < odds, "yes", "no")
    lines = (",".join(map(str, row)) + "\n" for row in zip(*columns.values(), strict=True))
    path.write_text(",".join(columns) + "\n" + "".join(lines))


@pytest.fixture(scope="module")
def bag(tmp_path_factory):
    home = tmp_path_factory.mktemp("explained")
    write_table(home / "train.csv", 500, 0)
    write_table(home / "test.csv", 80, 1)
    data = "data.path=train.csv", "data.label=kind", "data.test=test.csv", "data.fold=all"
    model = "model=mlp", "model.hidden=[8]", "optimizer.lr=0.02", "sink.compile=false"
    fit(home / "run", *data, "data.folds=3", *model, *QUICK, "steps=150")
    return home


@pytest.fixture
def command(bag, monkeypatch, capsys):
    monkeypatch.chdir(bag)

    def run(*words, status=0):
        returned, printed = main.run(["run_dir=run", *words]), capsys.readouterr()
        assert returned == status, printed.err
        return printed.out + printed.err

    return run


def test_the_columns_that_matter_come_before_all_noise(command):
    assert "500 out-of-fold rows" in command("mode=explain", "output=importance.csv")
    table = read_csv("importance.csv")
    assert [*table] == ["column", "importance"]
    assert set(table["column"][:3]) == {"slope", "'=step", "town"}
    found = numbers(table["importance"])
    assert found.tolist() == sorted(found, reverse=True)
    assert found[2] > 3 * np.abs(found[3:]).max()


@pytest.mark.parametrize(("metric", "scoring"), [("loss", "neg_log_loss"), ("auc", "roc_auc")])
def test_importances_are_scikit_learns(command, metric, scoring):
    words = "mode=explain", "input=test.csv", "explain.repeats=2", "explain.seed=7"
    command(*words, f"explain.metric={metric}", "output=found.parquet")
    found = dict(zip(*pq.read_table("found.parquet").to_pydict().values(), strict=True))
    table = read_csv("test.csv")

    class Opened(ClassifierMixin, BaseEstimator):
        classes_ = np.array(["no", "yes"])

        def fit(self):
            raise AssertionError

        def predict_proba(self, rows):
            _, answers = Predictor(run).predict(dict(zip(NAMES, rows.T.tolist(), strict=True)), [])
            return np.c_[answers["probability_no"], answers["probability_yes"]]

    rows = np.array([table[name] for name in NAMES], object).T
    with open_run(load_request(["mode=predict", "run_dir=run", "input=test.csv"])) as run:
        options = {"scoring": scoring, "n_repeats": 2, "random_state": 7}
        expected = permutation_importance(Opened(), rows, table["kind"], **options)
    assert [found[name] for name in NAMES] == pytest.approx(expected.importances_mean, abs=1e-6)


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("mode=explain explain.metric=acuracy", 'Did you mean "accuracy"'),
        ("mode=explain explain.metric=confusion_matrix", "It is a list"),
        ("mode=explain output=importance.npz", ".csv, .tsv or .parquet"),
        ("mode=explain output=train.csv", "Choose another name"),
        ("mode=explain optimizer.lr=1", "would ignore this"),
        ("mode=eval explain.repeats=2", "It is for: explain"),
    ],
)
def test_bad_requests_are_refused(command, words, reason):
    assert reason in command(*words.split(), status=2)


def test_out_of_fold_predictions_give_the_runs_scores_and_its_worst_errors(bag, command):
    command("mode=predict", "held_out=true", "output=held_out.parquet")
    table = pq.read_table("held_out.parquet")
    assert table.column_names[:4] == ["split", "line", "fold", "prediction"]
    assert table.schema.field("probability_yes").type == pa.float64()
    stored = json.loads((bag / "run/diagnostics.json").read_text())["splits"]
    for split, file, folds in ("valid", "train.csv", {0, 1, 2}), ("test", "test.csv", {-1}):
        own, true = table.filter(pc.field("split") == split).to_pydict(), read_csv(file)["kind"]
        assert own["line"] == [*range(2, len(true) + 2)]
        assert set(own["fold"]) == folds
        loss = log_loss(true, own["probability_yes"])
        assert loss == pytest.approx(summary(bag / "run")["metrics"][f"{split}/loss"])
        wrongness = np.abs((np.array(true) == "yes") - np.array(own["probability_yes"]))
        assert [each["line"] - 2 for each in stored[split]["worst"][:5]] == [
            *np.argsort(-wrongness)[:5]
        ]

    command("mode=predict", "held_out=true", "output=held_out.csv")
    text = read_csv("held_out.csv")
    assert text["prediction"] == table["prediction"].to_pylist()
    assert text["fold"] == [str(fold) for fold in table["fold"].to_pylist()]


def test_parquet_holds_the_columns_of_a_csv_with_text_as_it_is(bag, command):
    lines = (bag / "test.csv").read_text().splitlines()
    rows = [f"{line},={at}" for at, line in enumerate(lines[1:] * 30)]
    (bag / "many.csv").write_text("\n".join([f"{lines[0]},prediction", *rows]))
    for ending in "csv", "parquet":
        command("mode=predict", "input=many.csv", f"output=many_out.{ending}")
    text, table = read_csv("many_out.csv"), pq.read_table("many_out.parquet").to_pydict()
    assert [*table] == [*text]
    assert table["input_prediction"] == [f"={at}" for at in range(2400)]
    np.testing.assert_allclose(table["probability_no"], numbers(text["probability_no"]), rtol=1e-6)


def test_the_report_has_importances_curves_and_errors(bag):
    page = Page(bag / "run/report.html")
    first = [row[0] for row in page.rows if row and row[0] in NAMES][:3]
    assert set(first) == MATTER
    assert page.curve("roc")[0] == (0, 0)
    assert page.curve("roc")[-1] == (1, 1)
    worst = json.loads((bag / "run/diagnostics.json").read_text())["splits"]["test"]["worst"][0]
    names = [["no", "yes"][worst[side]] for side in ("true", "predicted")]
    assert [str(worst["line"]), *names] in [row[:3] for row in page.rows]
    for text in "Reliability", "Precision and recall", "the mean of 3 folds":
        assert text in page.text
    assert "Damaged" not in page.text
