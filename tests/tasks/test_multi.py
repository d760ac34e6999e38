"""Several labels of any kinds."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss, mean_absolute_error

from tests.launcher import train
from tests.support import summary
from tests.tasks.making import QUICK, numbers, read_csv, write_table
from trainer.data.prepare import prepare
from trainer.errors import InputError
from trainer.schema.data import TableSpec
from trainer.schema.task.labelled import AutoTaskSpec, MultiSpec
from trainer.tasks import build_task
from trainer.tasks.losses import example_losses


def with_gaps(path, rows, seed):
    """A table in which a third of `kind` and a fifth of `amount` are missing."""
    write_table(path, rows, seed)
    header, *lines = csv.reader(path.read_text().splitlines())
    for at, line in enumerate(lines):
        line[3], line[5] = line[3] if at % 3 else "", line[5] if at % 5 != 1 else "NA"
    path.write_text("".join(",".join(line) + "\n" for line in [header, *lines]))
    return path


def built(path, spec, labels=("kind", "amount")):
    others = sorted({"kind", "tags", "amount", "visits", "weight"} - set(labels))
    dataset = prepare(
        TableSpec(path=str(path), label=list(labels), ignore=others), spec.label_request
    )
    return build_task(spec, dataset.preprocessing.info), dataset


@pytest.fixture
def table(tmp_path):
    return with_gaps(tmp_path / "train.csv", 120, 0)


def test_the_loss_is_a_weighted_mean_of_each_labels_own_mean(table):
    task, dataset = built(table, MultiSpec(labels={"amount": {"weight": 3}}))
    targets = torch.tensor(dataset.train.arrays["target"])
    outputs = torch.randn(len(targets), 4, generator=torch.Generator().manual_seed(0))
    sums, counts, _ = example_losses(task, outputs.requires_grad_(), {"target": targets})

    has_kind, has_amount = ~targets.isnan().T
    kind = torch.nn.functional.cross_entropy(outputs[has_kind, :3], targets[has_kind, 0].long())
    amount = (outputs[has_amount, 3] - targets[has_amount, 1]).square().mean()
    torch.testing.assert_close(sums.sum() / counts.sum(), (kind + 3 * amount) / 4)
    (gradient,) = torch.autograd.grad(sums.sum(), outputs)
    assert not has_kind.all() and not gradient[~has_kind, :3].any() and gradient.isfinite().all()

    named = {"kind": outputs[:, :3], "amount": outputs[:, 3]}
    assert torch.equal(example_losses(task, named, {"target": targets}).sums, sums)


def test_a_key_goes_to_each_label_that_it_suits(table):
    spec = AutoTaskSpec(loss="quantile", metrics=["f1_macro", "mae"], class_weights="balanced")
    task, dataset = built(table, spec)
    assert task.metric_names == ["kind/loss", "kind/f1_macro", "amount/loss", "amount/mae"]
    assert [task.higher_is_better(name) for name in task.metric_names] == [False, True] + [
        False
    ] * 2
    assert [head.task.loss for head in task.heads] == ["cross_entropy", "quantile"]
    assert dataset.preprocessing.signature.heads == (("classification", 3), ("regression", 3))


@pytest.mark.parametrize(
    ("settings", "key", "words"),
    [
        ({"metrics": ["acuracy"]}, "task.metrics", 'Did you mean "accuracy"'),
        ({"focal_gamma": 1.0}, "task.focal_gamma", "none of the labels"),
        ({"labels": {"amont": {}}}, "task.labels.amont", 'Did you mean "amount"'),
        ({"labels": {"kind": {"loss": "mae"}}}, "task.labels.kind.loss", "does not suit"),
        ({"labels": {"kind": {"weight": 0}, "amount": {"weight": 0}}}, "task.labels", "weighs 0"),
    ],
)
def test_a_key_that_suits_no_label_is_refused(table, settings, key, words):
    with pytest.raises(InputError) as caught:
        built(table, MultiSpec.model_validate(settings))
    (problem,) = caught.value.problems
    assert problem.subject == key and words in problem.reason


def test_columns_of_yes_and_no_stay_multilabel(tmp_path):
    lines = [f"{at},{at % 2},{'yes' if at % 3 else 'no'}" for at in range(60)]
    (path := tmp_path / "flags.csv").write_text("\n".join(["x,a,b", *lines]))
    spec = TableSpec(path=str(path), label=["a", "b"], columns={"x": "number"})
    assert prepare(spec).label_kind == "multilabel"
    assert prepare(spec, MultiSpec().label_request).label_kind == "multi"


def test_the_scores_of_the_default_model_are_those_of_its_predictions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with_gaps(Path("train.csv"), 400, 0), with_gaps(Path("test.csv"), 90, 1)
    data = "data.path=train.csv", "data.test=test.csv", "data.ignore=[tags,visits,weight]"
    train(*data, "data.label=[kind,amount]", *QUICK, "epochs=8", "run_dir=run", cwd=tmp_path)
    train("mode=predict", "run_dir=run", "input=test.csv", "output=out.csv", cwd=tmp_path)

    scores, given, found = summary(Path("run")), read_csv("test.csv"), read_csv("out.csv")
    kinds, amounts = np.array(given["kind"]), np.array(given["amount"])
    has_kind, has_amount = kinds != "", amounts != "NA"
    odds = np.stack([numbers(found[f"kind/probability_{k}"]) for k in ("ant", "bee", "cow")], 1)
    expected = {
        "kind/accuracy": accuracy_score(
            kinds[has_kind], np.array(found["kind/prediction"])[has_kind]
        ),
        "kind/loss": log_loss(kinds[has_kind], (odds / odds.sum(1)[:, None])[has_kind]),
        "amount/mae": mean_absolute_error(
            numbers(amounts[has_amount]), numbers(found["amount/prediction"])[has_amount]
        ),
    }
    assert {n: scores["metrics"][f"test/{n}"] for n in expected} == pytest.approx(expected, 1e-5)
    assert scores["baseline"]["metrics"].keys() == scores["metrics"].keys()
    assert not scores["baseline"]["not_beaten"]
