"""The multilabel task, class weights, and the losses of ensembles."""

import json

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from tests import support
from tests.tasks import making
from tests.tasks.making import directions, losses, measure
from trainer.errors import InputError

CLASSES = ["a", "b", "7"]
TARGETS = {
    "classification": torch.tensor([0] * 5 + [1] * 4 + [2]),
    "multilabel": (torch.arange(10)[:, None] < torch.tensor([5, 4, 1])).to(torch.uint8),
    "regression": torch.linspace(-1, 1, 10),
}


def task_of(kind, classes=CLASSES, **options):
    classes = None if kind == "regression" else classes
    return making.task_of(kind, classes or (), [5, 4, 1], **options)


def outputs_of(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_multilabel_agrees_with_mindspore():
    (case,) = json.loads(support.shared("mindspore/metrics.json").read_text())["multilabel"]
    task = task_of("multilabel", list("abcd"), metrics=list(case["expected"]))
    metrics = measure(task, torch.tensor(case["predictions"]) - 0.5, torch.tensor(case["labels"]))
    assert {name: metrics[name] for name in case["expected"]} == pytest.approx(case["expected"])


def test_multilabel_metrics_are_what_one_would_count():
    true = torch.tensor([[1, 0, 0], [1, 1, 0], [0, 0, 0], [0, 1, 0]])
    logits = torch.tensor([[2.0, -1, -1], [1, -2, -1], [-1, -3, -1], [3, 1, -1]])
    expected = {
        "accuracy": 2 / 4,
        "hamming": 2 / 12,
        "precision": (2 / 3 + 1) / 2,
        "recall": (1 + 1 / 2) / 2,
        "f1": (4 / 5 + 2 / 3) / 2,
        "f1_micro": 3 / 4,
        "precision_samples": (1 + 1 + 1 / 2) / 4,
        "recall_samples": (1 + 1 / 2 + 1) / 4,
        "f1_samples": (1 + 2 / 3 + 2 / 3) / 4,
        "auc": (1 / 2 + 3 / 4) / 2,
    }
    task = task_of("multilabel", metrics=[*expected, "auc_per_class"])
    metrics = measure(task, logits, true)
    assert metrics.pop("auc_per_class") == [0.5, 0.75, None]
    loss = functional.binary_cross_entropy_with_logits(logits, true.float()).item()
    assert metrics == pytest.approx(expected | {"loss": loss})
    assert [name for name, up in directions(task).items() if not up] == ["loss", "hamming"]


@pytest.mark.parametrize(
    ("kind", "wanted", "weights"),
    [
        ("classification", "balanced", [1 / 5, 1 / 4, 1.0]),
        ("classification", {7: 3.0}, [1, 1, 3.0]),
        ("multilabel", "balanced", [1, 6 / 4, 9.0]),
        ("multilabel", {"b": 0.5}, [1, 0.5, 1]),
    ],
)
def test_weighted_losses_are_those_of_torch(kind, wanted, weights):
    task, outputs, targets = task_of(kind, class_weights=wanted), outputs_of(10, 3), TARGETS[kind]
    if kind == "classification":
        expected = functional.cross_entropy(outputs, targets, torch.tensor(weights))
    else:
        expected = functional.binary_cross_entropy_with_logits(
            outputs, targets.float(), pos_weight=torch.tensor(weights)
        )
    traced = make_fx(lambda *pair: losses(task, *pair), tracing_mode="fake")(outputs, targets)
    assert not traced.graph.find_nodes(op="get_attr"), "a constant keeps a step from compiling"
    sums, counts = traced(outputs, targets)
    torch.testing.assert_close(sums.sum() / counts.sum(), expected)
    assert measure(task, outputs, targets)["loss"] == pytest.approx(expected.item())


def test_weights_need_classes_that_exist():
    with pytest.raises(InputError, match=r"task\.class_weights\.B: .*Did you mean \"b\""):
        task_of("classification", class_weights={"B": 2.0})
    with pytest.raises(InputError, match="regression task has none"):
        task_of("regression", class_weights="balanced")


@pytest.mark.parametrize("kind", TARGETS)
def test_an_ensemble_has_the_mean_loss_of_its_members(kind):
    task = task_of(kind, class_weights=None if kind == "regression" else "balanced")
    outputs = outputs_of(10, 4, task.target.width)
    sums, counts = losses(task, {"members": outputs}, TARGETS[kind])
    each = [losses(task, member, TARGETS[kind])[0] for member in outputs.unbind(dim=1)]
    torch.testing.assert_close(sums, torch.stack(each).mean(dim=0))
    assert counts.tolist() == [1] * 10
