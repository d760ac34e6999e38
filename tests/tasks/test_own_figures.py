"""Whole runs agree with torch's and scikit-learn's figures, however their batches are divided."""

import pytest
import torch
from sklearn.metrics import cohen_kappa_score, f1_score, log_loss, mean_absolute_error
from torch.nn import functional

from tests.launcher import train
from tests.support import rows, summary
from tests.tasks.making import QUICK, numbers, read_csv, table_words

DIVISIONS = [(), ("micro_batch_size=7",), ("parallel.workers=2", "micro_batch_size=11")]
KAPPA = "task.metrics=[{_target_:sklearn.metrics.cohen_kappa_score}]"


def fit(home, command, *words):
    """Train on whole batches. Return the figures after 8 steps, and the predictions behind them.

    The loss of step 9 is that of the training split under the weights of step 8.
    """
    sizes = "batch_size=120", "steps=9", "log_every=1", "eval_every=1", "checkpoint.every=8"
    quick = [word for word in QUICK if not word.startswith("batch_size")]
    train(*words, *quick, *sizes, "model=mlp", "optimizer.lr=0.02", "run_dir=run", cwd=home)
    logged = {row["step"]: row for row in rows(home / "run/metrics.jsonl")}
    tables = []
    for name in ("train", "valid"):
        command("mode=predict", "run_dir=run", "weights=8", f"input={name}.csv", "output=out.csv")
        tables.append(read_csv(f"{name}.csv") | read_csv("out.csv"))
    assert summary(home / "run")["baseline"]["metrics"]["valid/loss"] is not None
    return logged[8] | {"train/loss": logged[9]["train/loss"]}, *tables


@pytest.mark.parametrize("division", DIVISIONS)
def test_poisson(home, command, division):
    loss = "task=regression", "task.loss._target_=torch.nn.PoissonNLLLoss"
    found, *tables = fit(home, command, *table_words("visits"), *loss, *division)
    for split, table in zip(("train", "valid"), tables, strict=True):
        rates, visits = (torch.tensor(numbers(table[name])) for name in ("prediction", "visits"))
        expected = torch.nn.PoissonNLLLoss()(rates.log(), visits).item()
        assert found[f"{split}/loss"] == pytest.approx(expected, abs=1e-5)
    assert found["valid/mae"] == pytest.approx(mean_absolute_error(visits, rates), abs=1e-5)


@pytest.mark.parametrize("division", DIVISIONS)
@pytest.mark.parametrize("loss", ["task.label_smoothing=0.1", "task.loss=focal"])
def test_kappa_with_a_smoothed_or_a_focal_loss(home, command, division, loss):
    found, *tables = fit(home, command, *table_words("kind"), loss, KAPPA, *division)
    for split, table in zip(("train", "valid"), tables, strict=True):
        classes = ["ant", "bee", "cow"]
        logs = torch.tensor(numbers([table[f"probability_{name}"] for name in classes])).T.log()
        true = torch.tensor([classes.index(name) for name in table["kind"]])
        expected = functional.cross_entropy(logs, true, label_smoothing=0.1)
        if "focal" in loss:
            own = logs.gather(1, true[:, None])
            expected = (-((1 - own.exp()) ** 2) * own).mean()
        assert found[f"{split}/loss"] == pytest.approx(expected.item(), abs=1e-5)
    kappa = cohen_kappa_score(table["kind"], table["prediction"])
    assert found["valid/cohen_kappa_score"] == pytest.approx(kappa) and kappa > 0.2


@pytest.mark.parametrize("division", DIVISIONS[::2])
def test_weights_count_in_the_loss_and_in_every_metric(home, command, division):
    metrics = KAPPA.replace("[", "[f1_macro,")
    words = *table_words("kind", "weight"), "data.weight=weight", metrics
    found, *tables = fit(home, command, *words, *division)
    for split, table in zip(("train", "valid"), tables, strict=True):
        by = {"sample_weight": numbers(table["weight"])}
        shares = numbers([table[f"probability_{name}"] for name in ("ant", "bee", "cow")]).T
        expected = log_loss(table["kind"], shares / shares.sum(axis=1, keepdims=True), **by)
        assert found[f"{split}/loss"] == pytest.approx(expected, abs=1e-5)
    pair = table["kind"], table["prediction"]
    assert found["valid/f1_macro"] == pytest.approx(f1_score(*pair, average="macro", **by))
    assert found["valid/cohen_kappa_score"] == pytest.approx(cohen_kappa_score(*pair, **by))
