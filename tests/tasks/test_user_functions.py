"""The losses and metrics that `_target_` names, on given outputs."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from torch import nn
from torch.nn import functional

from tests.tasks.making import directions, measure, task_of
from trainer.errors import InputError
from trainer.signature import TARGET
from trainer.tasks.losses import OutputShapeError
from trainer.tasks.scoring import MetricWarning


def named(target, name=None, **args):
    return {"target": target, "args": args} | ({"name": name} if name else {})


def sklearn(function, name=None, **args):
    return named(f"sklearn.metrics.{function}", name, **args)


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def weigh(outputs, targets):
    return functional.cross_entropy(outputs["logits"], targets, reduction="none") * outputs["w"]


class Agreement:
    def __init__(self, scale: float):
        self.scale = scale

    def __call__(self, y_true, y_score, sample_weight=None):
        return self.scale * np.average(
            y_score[np.arange(len(y_true)), y_true], weights=sample_weight
        )


@pytest.mark.parametrize(
    "target", ["torch.nn.CrossEntropyLoss", "torch.nn.functional.cross_entropy"]
)
def test_torchs_cross_entropy_leaves_out_what_it_ignores(target):
    logits, labels = randn(4, 3, 2), torch.tensor([[0, -100], [-100, -100], [2, 1], [1, 1]])
    task = task_of("classification", list("abc"), target={"shape": (2,)}, loss=named(target))
    expected = nn.CrossEntropyLoss()(logits, labels).item()
    for outputs in (logits, logits.movedim(1, 2)):
        assert measure(task, outputs, labels, [1, 1, 2])["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(), (3,), (2, 3)])
def test_a_loss_of_numbers_takes_a_target_of_any_shape(shape):
    targets = randn(7, *shape)
    outputs = randn(7, int(np.prod(shape))).flip(0)
    task = task_of(
        "regression", target={"shape": shape}, loss=named("torch.nn.HuberLoss", delta=0.5)
    )
    found, flat = measure(task, outputs, targets, [3, 4]), targets.reshape(7, -1)
    assert found["loss"] == pytest.approx(nn.HuberLoss(delta=0.5)(outputs, flat).item())
    assert found["r2"] == pytest.approx(reference.r2_score(flat, outputs), abs=1e-6)


@pytest.mark.parametrize("loss", ["torch.nn.NLLLoss", "torch.nn.functional.nll_loss"])
def test_the_negative_log_likelihood_takes_logits_or_log_probabilities(loss):
    logits, true = randn(20, 3), torch.arange(20) % 3
    task = task_of("classification", list("abc"), loss=named(loss))
    expected = functional.cross_entropy(logits, true).item()
    for outputs in (logits, logits.log_softmax(dim=1)):
        assert measure(task, outputs, true)["loss"] == pytest.approx(expected)


def test_under_bceloss_the_outputs_are_probabilities():
    logits, true = randn(20, 3), (randn(20, 3).flip(0) > 0).long()
    plain = task_of("multilabel", list("abc"))
    task = task_of("multilabel", list("abc"), loss=named("torch.nn.BCELoss"))
    assert measure(task, logits.sigmoid(), true) == pytest.approx(measure(plain, logits, true))
    decoded = task.decode(logits.sigmoid().double())
    assert decoded["prediction"] == plain.decode(logits.double())["prediction"]


@pytest.mark.parametrize("shape", [(), (2, 3)])
@pytest.mark.parametrize("loss", ["BCEWithLogitsLoss", "BCELoss"])
def test_under_a_binary_loss_one_output_stands_for_the_second_class(loss, shape):
    odds, true = randn(20, *shape), (randn(20, *shape).flip(0) > 0).long()
    if shape:
        true[::3, 0] = -1
    options = {"target": {"shape": shape}, "metrics": ["accuracy", "auc"]}
    plain = task_of("classification", ["no", "yes"], [3, 1], **options)
    task = task_of(
        "classification", ["no", "yes"], [3, 1], loss=named(f"torch.nn.{loss}"), **options
    )
    logits = torch.stack([-odds / 2, odds / 2], dim=1)
    expected = measure(plain, logits, true)
    single = odds.sigmoid() if loss == "BCELoss" else odds
    for outputs in (single, single[:, None], *([] if loss == "BCELoss" else [logits])):
        assert measure(task, outputs, true, [7, 13]) == pytest.approx(expected, rel=1e-5)
    assert task.trivial_metrics({TARGET: true}) == pytest.approx(
        plain.trivial_metrics({TARGET: true}), rel=1e-5
    )
    with pytest.raises(OutputShapeError, match="For one logit, set"):
        measure(plain, odds[:, None], true)


def test_the_weights_of_torchs_losses_may_be_plain_numbers():
    logits, true = randn(9, 2), torch.arange(9) % 2
    task = task_of("classification", "ab", loss=named("torch.nn.CrossEntropyLoss", weight=[1, 3]))
    expected = functional.cross_entropy(logits, true, torch.tensor([1.0, 3.0]))
    assert measure(task, logits, true)["loss"] == pytest.approx(expected.item())
    task = task_of("classification", "ab", loss=named("torch.nn.BCEWithLogitsLoss", pos_weight=3))
    expected = nn.BCEWithLogitsLoss(pos_weight=torch.tensor(3.0))(logits[:, 0], true.float())
    assert measure(task, logits[:, 0], true)["loss"] == pytest.approx(expected.item())


def test_bceloss_takes_a_sure_probability_and_refuses_two():
    task = task_of("classification", list("ab"), loss=named("torch.nn.BCELoss"), metrics=["auc"])
    true = torch.tensor([0, 1])
    assert measure(task, true.float(), true) == {"loss": 0, "auc": 1}
    with pytest.raises(OutputShapeError, match="needs 1 probability"):
        measure(task, torch.eye(2), true)


def test_a_loss_that_reads_other_outputs_has_no_baseline_but_the_metrics_do():
    task = task_of("classification", list("ab"), [3, 1], loss=named(f"{__name__}.weigh"))
    labels, outputs = torch.tensor([0, 0, 1]), {"logits": torch.zeros(3, 2), "w": torch.ones(3)}
    assert task.losses(outputs, {TARGET: labels})[0].tolist() == pytest.approx([np.log(2)] * 3)
    assert task.trivial_metrics({TARGET: labels})["accuracy"] == pytest.approx(2 / 3)
    assert "loss" not in task.trivial_metrics({TARGET: labels})


def test_metrics_get_classes_or_probabilities_and_weights():
    logits, true, weights = randn(30, 3), torch.arange(30) % 3, randn(30).abs()
    wanted = [
        sklearn("cohen_kappa_score", "kappa", weights="quadratic"),
        sklearn("log_loss"),
        sklearn("matthews_corrcoef"),
        named(f"{__name__}.Agreement", scale=2.0),
    ]
    task = task_of("classification", list("abc"), metrics=wanted)
    found, predicted = measure(task, logits, true, [7, 23], weights), logits.argmax(dim=1)
    shares, by = logits.double().softmax(dim=1).numpy(), {"sample_weight": weights.numpy()}
    assert found == pytest.approx(
        {
            "loss": reference.log_loss(true, shares, **by),
            "log_loss": reference.log_loss(true, shares, **by),
            "kappa": reference.cohen_kappa_score(true, predicted, weights="quadratic", **by),
            "matthews_corrcoef": reference.matthews_corrcoef(true, predicted, **by),
            "Agreement": Agreement(2)(true.numpy(), shares, **by),
        },
        abs=1e-6,
    )
    assert list(directions(task).values()) == [False, True, False, None, None]


def test_a_metric_that_is_undefined_for_the_predictions_is_null():
    task = task_of("regression", metrics=[sklearn("mean_poisson_deviance"), "mae"])
    with pytest.warns(MetricWarning, match="mean_poisson_deviance raised ValueError"):
        found = measure(task, -torch.ones(3, 1), torch.ones(3))
    assert (found["mean_poisson_deviance"], found["mae"]) == (None, 2)


def test_a_metric_that_would_ignore_the_weights_is_refused():
    task = task_of("regression", metrics=[sklearn("max_error")])
    with pytest.raises(InputError, match=r"task\.metrics\.0: .*no argument sample_weight"):
        measure(task, torch.ones(3, 1), torch.ones(3))
