"""Regression by quantiles."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import mean_pinball_loss

from tests.launcher import train
from tests.support import summary
from tests.tasks.making import QUICK, losses, measure, numbers, read_csv, table_words, task_of
from trainer.errors import InputError
from trainer.schema.task.labelled import AutoTaskSpec


def task_at(levels, **options):
    target = {"mean": 10.0, "scale": 4.0, "quantiles": dict.fromkeys(levels, 10.0)}
    return task_of(
        "regression", target=target, examples=50, loss="quantile", quantiles=levels, **options
    )


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_and_metrics_agree_with_scikit_learn(seed):
    chance, levels = np.random.default_rng(seed), [0.1, 0.5, 0.8]
    outputs, targets, weights = (torch.tensor(chance.random(s)) for s in ((40, 3), 40, 40))
    found = measure(task_at(levels), outputs, targets, [7, 33], weights)

    true, each = targets.numpy() * 4 + 10, np.sort(outputs.numpy()) * 4 + 10
    pinball = np.mean(
        [
            mean_pinball_loss(true, column, alpha=level, sample_weight=weights)
            for level, column in zip(levels, each.T, strict=True)
        ]
    )
    by_example = {
        "mae": abs(each[:, 1] - true),
        "coverage": (each[:, 0] <= true) & (true <= each[:, 2]),
        "interval_width": each[:, 2] - each[:, 0],
    }
    expected = {name: np.average(v, weights=weights) for name, v in by_example.items()}
    assert found == pytest.approx({"loss": pinball / 4, "pinball": pinball, **expected})


def test_each_member_of_an_ensemble_has_its_own_loss():
    task, members, targets = task_at([0.2, 0.5]), torch.randn(6, 4, 2), torch.randn(6)
    alone = [losses(task, one.requires_grad_(), targets)[0] for one in members.unbind(dim=1)]
    torch.testing.assert_close(losses(task, {"members": members}, targets)[0], sum(alone) / 4)


def test_the_median_joins_an_interval_and_not_a_lone_level():
    assert AutoTaskSpec(loss="quantile", quantiles=[0.9, 0.1]).levels == (0.1, 0.5, 0.9)
    assert task_at([0.9]).decode(torch.ones(1, 1)) == {"prediction": [14], "quantile_0.9": [14]}


def test_quantiles_go_with_their_loss_only():
    with pytest.raises(InputError, match=r"task\.quantiles: It is for task\.loss=quantile"):
        task_of("regression", quantiles=[0.1])
    with pytest.raises(InputError, match=r"task\.loss: This run's model predicts a mean"):
        task_of("regression", loss="quantile")
    with pytest.raises(InputError, match=r"task\.loss: quantile does not suit classification"):
        task_of("classification", ["a", "b"], [1, 1], loss="quantile")


def test_the_default_models_intervals_follow_the_noise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chance = np.random.default_rng(0)
    for name in ("train.csv", "test.csv"):
        x, spread = chance.uniform(-2, 2, 1000), chance.choice([0.2, 2.0], 1000)
        cells = np.stack([x, spread, 3 * x + spread * chance.normal(size=1000)], axis=1)
        np.savetxt(name, cells, "%.4f", ",", header="x,spread,y", comments="")
    data = "data.path=train.csv", "data.test=test.csv", "data.label=y", "task.loss=quantile"
    train(*data, *QUICK, "batch_size=64", "epochs=25", "run_dir=run", cwd=tmp_path)
    train("mode=predict", "run_dir=run", "input=test.csv", "output=out.csv", cwd=tmp_path)

    found, true = read_csv("out.csv"), cells[:, 2]
    low, middle, high = (numbers(found[f"quantile_{level}"]) for level in (0.05, 0.5, 0.95))
    assert (low <= middle).all() and (middle <= high).all()
    assert found["prediction"] == found["quantile_0.5"]
    coverage = ((low <= true) & (true <= high)).mean()
    assert summary(Path("run"))["metrics"]["test/coverage"] == pytest.approx(coverage, abs=2e-3)
    assert 0.83 < coverage < 0.97
    assert (high - low)[spread > 1].mean() > 3 * (high - low)[spread < 1].mean()


def test_a_graph_alone_knows_its_quantiles(home, command):
    pytest.importorskip("onnxruntime")
    words = "model=mlp", "task.loss=quantile", "task.quantiles=[0.2,0.8]", "steps=2"
    train(*table_words("amount"), *QUICK, *words, "run_dir=run", cwd=home)
    command("mode=export", "run_dir=run", "output=run.onnx")
    for name, source in (("own", "run_dir=run"), ("exported", "weights=run.onnx")):
        command("mode=predict", source, "input=valid.csv", f"output={name}.csv")
    own, exported = (numbers(read_csv(f"{n}.csv")["quantile_0.8"]) for n in ("own", "exported"))
    np.testing.assert_allclose(exported, own, atol=1e-5)
