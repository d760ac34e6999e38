"""The metrics of classes against scikit-learn, on seeded random predictions."""

import numpy as np
import pytest
import torch
from sklearn import metrics as reference
from sklearn.calibration import calibration_curve

from tests.tasks.making import directions, measure, task_of
from trainer.errors import InputError

SCORES = {
    "precision": reference.precision_score,
    "recall": reference.recall_score,
    "f1": reference.f1_score,
    "f2": lambda *pair, **options: reference.fbeta_score(*pair, beta=2, **options),
}
RANKINGS = {"auc": reference.roc_auc_score, "average_precision": reference.average_precision_score}


def assert_measures(expected, kind, logits, true, weights=None, **options):
    classes = [f"c{at}" for at in range(logits.shape[1])]
    task = task_of(kind, classes, metrics=list(expected), **options)
    weights = None if weights is None else torch.tensor(weights)
    found = measure(task, torch.tensor(logits), torch.tensor(true), weights=weights)
    for name, value in expected.items():
        assert np.ravel(found[name]).tolist() == pytest.approx(np.ravel(value).tolist()), name


def f_scores(true, predicted, averages, **options):
    return {
        name + suffix: score(true, predicted, average=average, zero_division=0, **options)
        for name, score in SCORES.items()
        for suffix, average in averages.items()
    }


MEANS = {"_macro": "macro", "_micro": "micro", "_weighted": "weighted"}


@pytest.mark.parametrize("seed", range(8))
def test_two_classes(seed):
    chance, positive = np.random.default_rng(seed), seed % 2
    true = np.r_[0, 1, chance.random(40) < chance.random()].astype(int)
    margins = chance.integers(-3, 3, len(true)) + true  # with ties
    predicted, sign = (margins > 0).astype(int), 1 if positive else -1
    expected = f_scores(true, predicted, {"": "binary"}, pos_label=positive)
    expected |= f_scores(true, predicted, MEANS | {"_per_class": None})
    expected |= {name: rank(true == positive, sign * margins) for name, rank in RANKINGS.items()}
    expected["balanced_accuracy"] = reference.balanced_accuracy_score(true, predicted)
    logits = np.c_[0.0 * margins, margins]
    assert_measures(expected, "classification", logits, true, positive_class=f"c{positive}")


@pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")
@pytest.mark.parametrize("seed", range(8))
def test_more_classes_of_which_some_are_absent(seed):
    chance = np.random.default_rng(seed)
    count = chance.integers(4, 9)
    true = np.r_[0, 1, chance.integers(count - 2, size=20)]
    logits = chance.normal(size=(len(true), count)) + np.eye(count)[true]
    logits[:, -1] -= 9  # never predicted either
    predicted, shares = logits.argmax(axis=1), torch.tensor(logits).softmax(dim=1).numpy()
    expected = f_scores(true, predicted, MEANS | {"": "macro"})
    expected |= f_scores(true, predicted, {"_per_class": None}, labels=range(count))
    expected["balanced_accuracy"] = reference.balanced_accuracy_score(true, predicted)
    for name, rank in RANKINGS.items():
        expected[name] = np.mean([rank(true == at, shares[:, at]) for at in set(true)])
    assert_measures(expected, "classification", logits, true)


@pytest.mark.parametrize("seed", range(8))
def test_multilabel(seed):
    chance = np.random.default_rng(seed)
    true = np.r_[np.eye(4), chance.random((20, 4)) < 0.3].astype(int)
    logits = chance.integers(-3, 3, true.shape) + 1.0 * true
    expected = f_scores(true, logits > 0, MEANS | {"": "macro", "_samples": "samples"})
    expected |= {name: rank(true, logits) for name, rank in RANKINGS.items()}
    expected["accuracy"] = reference.accuracy_score(true, logits > 0)
    expected["hamming"] = reference.hamming_loss(true, logits > 0)
    assert_measures(expected, "multilabel", logits, true)

    # A class that is neither present nor predicted changes no mean.
    del expected["hamming"]
    absent = np.zeros((len(true), 1), int)
    assert_measures(expected, "multilabel", np.c_[logits, absent - 1], np.c_[true, absent])


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_weighted_classes(seed, count):
    chance = np.random.default_rng(seed)
    true = np.r_[:count, chance.integers(count, size=40)]
    logits = chance.normal(size=(len(true), count)) + np.eye(count)[true]
    by = {"sample_weight": np.r_[np.ones(count), chance.integers(5, size=40) / 3]}  # some are 0
    predicted, shares = logits.argmax(axis=1), torch.tensor(logits).softmax(dim=1).numpy()
    plain = {"": "binary" if count == 2 else "macro"}
    expected = f_scores(true, predicted, MEANS | plain | {"_per_class": None}, **by)
    expected["accuracy"] = reference.accuracy_score(true, predicted, **by)
    expected["balanced_accuracy"] = reference.balanced_accuracy_score(true, predicted, **by)
    expected["perplexity"] = np.exp(reference.log_loss(true, shares, **by))
    expected["confusion_matrix"] = reference.confusion_matrix(true, predicted, **by)
    for name, rank in RANKINGS.items():
        each = [rank(true == at, shares[:, at], **by) for at in range(count)]
        expected |= {name: each[1] if count == 2 else np.mean(each), f"{name}_per_class": each}
    if count > 2:
        expected["top_2"] = reference.top_k_accuracy_score(true, shares, k=2, **by)
    assert_measures(expected, "classification", logits, true, by["sample_weight"])


@pytest.mark.parametrize("seed", range(3))
def test_weighted_multilabel(seed):
    chance = np.random.default_rng(seed)
    true = np.r_[np.eye(4), chance.random((20, 4)) < 0.3].astype(int)
    logits = chance.integers(-3, 3, true.shape) + 1.0 * true
    by = {"sample_weight": chance.random(len(true))}
    expected = f_scores(true, logits > 0, MEANS | {"_samples": "samples"}, **by)
    expected |= {name: rank(true, logits, **by) for name, rank in RANKINGS.items()}
    expected["accuracy"] = reference.accuracy_score(true, logits > 0, **by)
    expected["hamming"] = reference.hamming_loss(true, logits > 0, **by)
    assert_measures(expected, "multilabel", logits, true, by["sample_weight"])


def calibration_error(came, probabilities, counts):
    """From scikit-learn's curve, which takes no weights: each example is repeated instead."""
    came, probabilities = np.repeat(came, counts), np.repeat(probabilities, counts)
    observed, expected = calibration_curve(came, probabilities, n_bins=10)
    sizes = np.bincount(np.searchsorted(np.linspace(0, 1, 11)[1:-1], probabilities))
    return np.average(np.abs(observed - expected), weights=sizes[sizes > 0])


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("seed", range(6))
def test_correlation_and_calibration(seed, count):
    chance = np.random.default_rng(seed)
    true = np.r_[:count, chance.integers(count, size=60)]
    logits = chance.integers(-2, 2, (len(true), count)) + 1.0 * np.eye(count)[true]  # with ties
    logits[:, 0] += 9 * (seed == 5)  # one answer for all
    counts = chance.integers(4, size=len(true)) if seed % 2 else np.ones(len(true), int)
    predicted, shares = logits.argmax(axis=1), torch.tensor(logits).softmax(dim=1).numpy()
    claims = (true == 1, shares[:, 1]) if count == 2 else (true == predicted, shares.max(axis=1))
    expected = {
        "mcc": reference.matthews_corrcoef(true, predicted, sample_weight=counts),
        "brier": reference.brier_score_loss(true, shares, sample_weight=counts),
        "ece": calibration_error(*claims, counts),
    }
    assert_measures(expected, "classification", logits, true, counts * 1.0)


@pytest.mark.parametrize("seed", range(4))
def test_multilabel_correlation_and_calibration_are_means_over_the_classes(seed):
    chance = np.random.default_rng(seed)
    true = np.r_[np.eye(3), chance.random((40, 3)) < 0.3].astype(int)
    logits = chance.integers(-3, 3, true.shape) + 1.0 * true
    counts, shares = chance.integers(1, 2 + seed, len(true)), 1 / (1 + np.exp(-logits))
    scores = {
        "mcc": (reference.matthews_corrcoef, logits > 0),
        "balanced_accuracy": (reference.balanced_accuracy_score, logits > 0),
        "brier": (reference.brier_score_loss, shares),
        "ece": (lambda *pair, sample_weight: calibration_error(*pair, sample_weight), shares),
    }
    expected = {
        name: np.mean([score(true[:, at], given[:, at], sample_weight=counts) for at in range(3)])
        for name, (score, given) in scores.items()
    }
    assert_measures(expected, "multilabel", logits, true, counts * 1.0)


def test_the_reports_curves():
    chance = np.random.default_rng(0)
    true, weights = chance.integers(2, size=30), chance.integers(1, 4, 30)
    margins = chance.integers(-4, 4, 30) + 2.0 * true
    task = task_of("classification", ["no", "yes"])
    batch = {"target": torch.tensor(true), "weight": torch.tensor(weights)}
    found = task.diagnose(task.score(torch.tensor(np.c_[0 * margins, margins]), batch))
    (curve,), by = found["curves"], {"sample_weight": weights}
    false, recall, _ = reference.roc_curve(true, margins, drop_intermediate=False, **by)
    np.testing.assert_allclose(curve["roc"], np.c_[false, recall], atol=1e-4)
    precision, recall, _ = reference.precision_recall_curve(true, margins, **by)
    expected = np.c_[recall, precision][-2::-1]
    np.testing.assert_allclose(curve["precision_recall"], expected, atol=1e-4)
    repeated = np.repeat(true, weights), np.repeat(1 / (1 + np.exp(-margins)), weights)
    expected = np.transpose(calibration_curve(*repeated, n_bins=10)[::-1])
    np.testing.assert_allclose(np.array(found["reliability"])[:, :2], expected, atol=1e-4)
    first = found["worst"][0]
    assert (margins * (1 - 2 * true))[first["row"]] == (margins * (1 - 2 * true)).max()
    assert (first["true"], first["predicted"]) == (true[first["row"]], 1 - true[first["row"]])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_weighted_numbers(shape):
    chance = np.random.default_rng(0)
    (true, predicted), weights = chance.normal(size=(2, 30, *shape)), chance.random(30)
    scores = {"mae": reference.mean_absolute_error, "mse": reference.mean_squared_error}
    scores |= {"r2": reference.r2_score, "loss": reference.mean_squared_error}
    expected = {name: f(true, predicted, sample_weight=weights) for name, f in scores.items()}
    task = task_of("regression", target={"shape": shape}, metrics=list(scores))
    found = measure(task, *map(torch.tensor, (predicted, true)), [9, 21], torch.tensor(weights))
    assert found == pytest.approx(expected)


def test_a_positive_class_that_is_nowhere_has_no_score():
    expected = {"f1": None, "average_precision": None, "f1_macro": 1, "balanced_accuracy": 1}
    assert_measures(expected, "classification", np.eye(2)[[0, 0]], np.array([0, 0]))


@pytest.mark.parametrize(
    ("classes", "sizes", "positive"),
    [
        (["fraud", "ok"], [3, 97], "fraud"),
        (["ham", "spam"], [87, 13], "spam"),
        (["cat", "dog"], [48, 52], "dog"),
        (["cat", "dog"], [52, 48], "dog"),
        (["0", "1"], [5, 95], "1"),
        (["10", "9"], [95, 5], "10"),
        (["Yes", "no"], [95, 5], "Yes"),
        (["N", "Y"], [5, 95], "Y"),
        (["FALSE", "TRUE"], [5, 95], "TRUE"),
        (["negative", "positive"], [5, 95], "positive"),
        (["fraud", "not fraud"], [50, 50], "fraud"),
        (["nodule", "normal"], [5, 95], "nodule"),
    ],
)
def test_which_class_is_positive(classes, sizes, positive):
    assert (
        classes[task_of("classification", classes, sizes, metrics=["f1"]).positive_class]
        == positive
    )


def test_a_positive_class_must_be_one_of_two():
    with pytest.raises(InputError, match=r'task\.positive_class: .*Did you mean "fraud"'):
        task_of("classification", ["fraud", "ok"], positive_class="Fraud")
    with pytest.raises(InputError, match="exactly two classes"):
        task_of("classification", ["a", "b", "c"], positive_class="a")


@pytest.mark.parametrize(
    ("kind", "sizes", "added"),
    [
        ("classification", [40, 60], set()),
        ("classification", [3, 97], {"balanced_accuracy", "recall", "f1", "average_precision"}),
        ("classification", [3, 50, 47], {"balanced_accuracy", "f1_macro"}),
        ("classification", [0, 50, 47], set()),
        ("multilabel", [3, 50], {"f1_micro", "f1_macro"}),
    ],
)
def test_a_rare_class_gets_metrics_that_show_it(kind, sizes, added):
    task = task_of(kind, list("abc")[: len(sizes)], sizes)
    assert directions(task).keys() == {"loss", "accuracy", *added}
