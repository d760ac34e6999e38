"""A sweep ranks only scores that mean the same, of the recipes and data that it checked."""

import csv
import random
import shutil

import pytest
import yaml

from tests.report.pages import Page
from tests.sweep.results import column, results
from trainer.cli import main
from trainer.models import mlp
from trainer.sweep.runner import Runner

RECIPE = "data: {path: t.csv, label: y}\nmodel: mlp\nsteps: 2\nsink: {compile: false}\n"
CLASSES = "data.label=kind"


def write_table(path, seed=0):
    draw = random.Random(seed)
    with path.open("w", newline="") as file:
        rows = [(draw.gauss(0, 1), draw.gauss(0, 1), at) for at in range(120)]
        csv.writer(file).writerows(
            [
                ["x", "z", "y", "kind", "site"],
                *(
                    [x, z, 10 * x + z, "rare" if x > 1 else "usual", f"s{at % 10}"]
                    for x, z, at in rows
                ),
            ]
        )


@pytest.fixture
def sweep(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "r.yaml").write_text(RECIPE)
    for name, seed in {"t": 0, "copy": 0, "u": 1, "v": 2}.items():
        write_table(tmp_path / f"{name}.csv", seed)
    (tmp_path / "text.txt").write_text("the cat sat on a mat, and a dog lay by it.\n" * 60)

    def sweep(line, status=0, recipe=("+experiment=r.yaml",)):
        found = main.run(["-m", *recipe, "run_dir=s", *line.split()])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return sweep


def test_points_get_a_default_bag_only_if_all_do(sweep, monkeypatch, tmp_path):
    monkeypatch.setattr(mlp, "default_folds", lambda spec, _: 2 * (not spec.dropout), raising=False)

    def folds(line):
        shutil.rmtree(tmp_path / "s", ignore_errors=True)
        assert "Ranked by valid/loss" in sweep(line)
        configs = tmp_path.glob("s/*/config.yaml")
        return [yaml.safe_load(config.read_text())["data"]["fold"] for config in configs]

    assert folds("model.dropout=0,0.1") == [0, 0]
    assert folds("optimizer.lr=0.1,0.2") == ["all", "all"]
    assert "no single fold" in sweep("data.folds=2 data.fold=0,all", status=2)


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("task.loss=mse,huber", "ranked by valid/mae"),
        ("task.loss=mse,auto", None),
        ("task.loss=mse,mae objective.metric=valid/r2", None),
        ("task.loss=mse,mae task.metrics=[]", "share no other metric"),
        ("objective.metric=valid/r2,valid/mae", "ranked by valid/loss"),
        ("objective.metric=valid/r2,valid/loss task.loss=mse,mae", "ranked by valid/mae"),
        (f"{CLASSES} task.class_weights=null,balanced", "ranked by valid/balanced_accuracy"),
        (f"{CLASSES} task.class_weights.rare=2,20", "ranked by valid/balanced_accuracy"),
        (f"{CLASSES} task.class_weights=balanced data.folds=3 data.fold=0,2 batch_size=8,9", None),
        (
            f"{CLASSES} task.positive_class=rare,usual objective.metric=valid/f1",
            "ranked by valid/loss",
        ),
        ("data.path=t.csv,u.csv data.valid=v.csv", "ranked by valid/mae"),
        ("data.path=t.csv,copy.csv", None),
        ("data.ignore=x,z", None),
        ("data.path=t.csv,u.csv", "different examples"),
        ("data.valid=u.csv,v.csv", "different examples"),
        ("data.group=null,site", "different examples"),
        ("data.label=y,z", "different labels"),
    ],
)
def test_the_metric_means_the_same_at_every_point(sweep, line, note):
    notes = [text for text in sweep(f"mode=check {line}").splitlines() if "ranked" in text]
    assert [note in text for text in notes] == [True] * bool(note)


@pytest.mark.parametrize(
    ("line", "ranked"),
    [
        ("data.missing=[],[unknown]", False),
        ("data.missing=[],[unknown] data.valid=other.csv", False),
        ("data.missing=[],[-1]", True),
    ],
)
def test_points_that_skip_different_rows_are_not_ranked(sweep, tmp_path, line, ranked):
    for name, count in (("answers.csv", 90), ("other.csv", 60)):
        rows = [f"{at - 1},{('yes', 'no', 'unknown')[at % 3]}\n" for at in range(count)]
        (tmp_path / name).write_text("".join(["x,y\n", *rows]))
    printed = sweep(f"mode=check data.path=answers.csv data.label=y {line}", recipe=())
    assert ("different examples" not in printed) == ranked


def test_losses_per_token_of_two_tokenizers_are_not_ranked(sweep, tmp_path):
    tokenizers = pytest.importorskip("tokenizers")
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train([str(tmp_path / "text.txt")], vocab_size=270, show_progress=False)
    pairs.save(str(tmp_path / "tokenizer.json"))
    line = "mode=check data.path=text.txt data.context=8 data.tokenizer=characters,tokenizer.json"
    assert "different labels or tokens" in sweep(line, recipe=())


def test_the_smaller_scale_of_a_loss_does_not_win(sweep, tmp_path):
    (tmp_path / "a.yaml").write_text(f"{RECIPE}task: {{loss: huber}}\noptimizer: {{lr: 1e-9}}")
    (tmp_path / "b.yaml").write_text(f"{RECIPE}task: {{loss: mae}}\noptimizer: {{lr: 1e-3}}")
    printed = sweep("+experiment=a.yaml,b.yaml", recipe=())
    untrained, trained = results(tmp_path / "s")
    assert float(untrained["valid/loss"]) < float(trained["valid/loss"])
    assert float(untrained["valid/mae"]) > float(trained["valid/mae"])
    assert f"mode=predict run_dir=s/{trained['directory']}" in printed
    page = Page(tmp_path / "s/report.html")
    assert "By valid/mae, lowest first" in page.text
    assert [row[:2] for row in page.rows if row][:2] == [["1", "b.yaml"], ["2", "a.yaml"]]


def test_points_that_do_not_compare_have_no_winner(sweep, tmp_path):
    printed = sweep("data.label=y,z")
    assert "mode=predict" not in printed
    assert all(column(tmp_path / "s", "valid/mae"))
    for text in (printed, Page(tmp_path / "s/report.html").text):
        assert "Not ranked, as the points predict different labels" in text


def test_a_search_needs_scores_that_compare(sweep):
    pytest.importorskip("optuna")
    assert "different labels" in sweep("hydra/sweeper=optuna data.label=y,z", status=2)


def before_each_batch(monkeypatch, edit):
    run = Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: (edit(), run(*arguments)))


@pytest.mark.parametrize("searching", [False, True])
def test_edits_do_not_reach_a_live_sweep(sweep, tmp_path, monkeypatch, searching):
    line = "optimizer=sgd batch_size=8,16"
    if searching:
        pytest.importorskip("optuna")
        line += " hydra/sweeper=optuna hydra.sweeper.n_trials=2 hydra.sweeper.n_jobs=1"

    def edit():
        (tmp_path / "r.yaml").write_text(RECIPE.replace("steps: 2", "steps: 3"))
        (tmp_path / "conf/optimizer").mkdir(parents=True, exist_ok=True)
        (tmp_path / "conf/optimizer/sgd.yaml").write_text("type: adam")
        (tmp_path / "conf/config.yaml").write_text("seed: 7")

    before_each_batch(monkeypatch, edit)
    sweep(line)
    for name in column(tmp_path / "s", "directory"):
        config = yaml.safe_load((tmp_path / "s" / name / "config.yaml").read_text())
        assert (config["steps"], config["optimizer"]["type"], config["seed"]) == (2, "sgd", 0)


def test_a_point_whose_data_changed_gets_no_rank(sweep, tmp_path, monkeypatch):
    before_each_batch(monkeypatch, lambda: write_table(tmp_path / "t.csv", seed=5))
    assert "mode=predict" not in sweep("seed=0,", status=1)
    assert "data changed" in column(tmp_path / "s", "reason")[0]


def test_submitit_is_given_no_typed_password(sweep, tmp_path):
    pytest.importorskip("submitit")
    (tmp_path / "r.yaml").write_text(RECIPE + "checkpoint: {metadata: {password: opensesame}}")
    printed = sweep("seed=0,1 hydra/launcher=submitit_local", status=2)
    assert "oc.env" in printed and "opensesame" not in printed
    assert not (tmp_path / "s").exists()
