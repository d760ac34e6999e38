"""Losses and metrics, against recorded results and plain definitions."""

import json

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests import support
from tests.tasks.making import directions, losses, measure, task_of
from trainer.errors import InputError


def classification(count, metrics="auto", **options):
    classes = [str(at) for at in range(count)]
    return task_of("classification", classes, metrics=metrics, **options)


def regression(metrics="auto", mean=0.0, scale=1.0, **options):
    return task_of("regression", target={"mean": mean, "scale": scale}, metrics=metrics, **options)


def recorded(kind):
    cases = json.loads(support.shared("mindspore/metrics.json").read_text())[kind]
    cases = [case for case in cases if case["quirk"] is None]
    assert cases
    return cases


def test_classification_agrees_with_mindspore():
    for case in recorded("classification"):
        expected = case["expected"]
        if case["name"] == "a class never present nor predicted":  # MindSpore counts it as 0
            expected = {n: v * 4 / 3 if n.endswith("_macro") else v for n, v in expected.items()}
        logits = torch.tensor(case["probabilities"], dtype=torch.float64).log()
        task = classification(logits.shape[1], list(expected))
        metrics = measure(task, logits, torch.tensor(case["labels"]), case["batch_sizes"])
        for name, value in expected.items():
            ours, theirs = torch.tensor(metrics[name]).double(), torch.tensor(value).double()
            assert torch.allclose(ours, theirs, rtol=1e-6, atol=0), (case["name"], name)


def test_regression_agrees_with_mindspore():
    for case in recorded("regression"):
        labels = torch.tensor(case["labels"], dtype=torch.float64)
        predictions = torch.tensor(case["predictions"], dtype=torch.float64)
        mean, scale = labels.mean().item(), labels.std().item()
        outputs, targets = (((values - mean) / scale).float() for values in (predictions, labels))
        task = regression(list(case["expected"]), mean, scale)
        metrics = measure(task, outputs[:, None], targets, case["batch_sizes"])
        for name, value in case["expected"].items():
            assert metrics[name] == pytest.approx(value, rel=1e-6), (case["name"], name)


def test_classification_metrics_by_hand():
    true, predicted = torch.tensor([0, 0, 0, 1, 1]), torch.tensor([0, 0, 1, 1, 0])
    names = ["accuracy", "precision_per_class", "recall", "f1", "confusion_matrix", "auc_per_class"]
    metrics = measure(classification(3, names), torch.eye(3)[predicted], true)
    assert metrics["accuracy"] == 0.6
    assert metrics["confusion_matrix"] == [[2, 1, 0], [1, 1, 0], [0, 0, 0]]
    assert metrics["precision_per_class"] == pytest.approx([2 / 3, 1 / 2, 0])
    assert [metrics["recall"], metrics["f1"]] == pytest.approx([7 / 12, 7 / 12])
    assert metrics["auc_per_class"] == [pytest.approx(7 / 12), pytest.approx(7 / 12), None]


@pytest.mark.parametrize("seed", range(5))
def test_auc_counts_pairs_even_when_the_model_is_sure(seed):
    generator = torch.Generator().manual_seed(seed)
    margins = torch.randint(-8, 9, (60,), generator=generator).float() * 25
    targets = torch.randint(2, (60,), generator=generator)
    outputs = torch.stack([torch.zeros(60), margins], dim=1)
    pairs = (margins[targets == 1, None] - margins[targets == 0]).sign().double()
    metrics = measure(classification(2, ["auc"]), outputs, targets, [7, 50, 3])
    assert metrics["auc"] == pytest.approx((pairs.mean().item() + 1) / 2)


def test_tied_outputs_are_not_all_right():
    metrics = measure(classification(4, ["accuracy", "top_2"]), torch.zeros(4, 4), torch.arange(4))
    assert (metrics["accuracy"], metrics["top_2"]) == (0.25, 0.5)


def test_regression_metrics_are_in_the_labels_units():
    outputs, targets = torch.tensor([[-1.0], [0.5], [0.0]]), torch.tensor([-1.0, 0.0, 1.0])
    metrics = measure(regression(mean=100.0, scale=10.0), outputs, targets)
    expected = {"loss": 1.25 / 3, "mae": 5, "rmse": (125 / 3) ** 0.5, "r2": 1 - 125 / 200}
    assert metrics == pytest.approx(expected)


def test_undefined_values_are_null():
    one_class, broken = torch.tensor([1, 1]), torch.full((2, 2), torch.nan)
    assert measure(classification(2, ["auc"]), torch.eye(2), one_class)["auc"] is None
    assert measure(classification(2), broken, one_class) == {"loss": None, "accuracy": None}
    wrong = measure(classification(2, ["perplexity"]), 1e4 * torch.eye(2), one_class)
    assert wrong == {"loss": 5000, "perplexity": None}
    assert measure(regression(mean=0.1), torch.ones(3, 1), torch.zeros(3))["r2"] is None


@pytest.mark.parametrize("loss", ["cross_entropy", "mse", "mae", "huber"])
def test_the_traced_loss_is_the_scored_loss(loss):
    if loss == "cross_entropy":
        task, targets = classification(2), torch.tensor([1, 0])
        outputs, expected = torch.tensor([[1.0, 3.0], [1.0, 1.0]]).log(), [0.2876821, 0.6931472]
    else:
        task, targets = regression(loss=loss), torch.tensor([0.0, 1.0])
        outputs = torch.tensor([[0.5], [-2.0]])
        expected = {"mse": [0.25, 9], "mae": [0.5, 3], "huber": [0.125, 2.5]}[loss]
    traced = make_fx(lambda *batch: losses(task, *batch), tracing_mode="fake")(outputs, targets)
    sums, counts = traced(outputs, targets)
    assert sums.tolist() == pytest.approx(expected)
    assert counts.tolist() == [1, 1]
    assert measure(task, outputs, targets)["loss"] == pytest.approx(sum(expected) / 2)


def test_each_number_knows_its_direction():
    task = classification(3, ["top_2", "perplexity", "confusion_matrix", "loss"])
    assert directions(task) == {"loss": False, "top_2": True, "perplexity": False}
    assert directions(regression()) == {"loss": False, "mae": False, "rmse": False, "r2": True}


def test_unknown_and_unsuitable_names_are_refused_together():
    with pytest.raises(InputError) as caught:
        classification(3, ["acuracy", "rmse", "top_5"], loss="mse")
    loss, typo, unsuitable, too_many = caught.value.problems
    assert (loss.subject, typo.subject) == ("task.loss", "task.metrics")
    assert "cross_entropy" in loss.reason
    assert 'Did you mean "accuracy"?' in typo.reason
    assert 'no metric "rmse" for classification' in unsuitable.reason
    assert "with 3 classes" in too_many.reason
