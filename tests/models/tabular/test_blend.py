"""The parts that are fitted directly: trees, target statistics, repeated rows and their weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from trainer.models import build_model, design_model
from trainer.models.fitted import FoldedExamples
from trainer.models.tabular.labelled import Labelled
from trainer.models.tabular.splits import binned
from trainer.models.tabular.stacking import stacking_weights
from trainer.models.tabular.statistics import target_statistics
from trainer.schema.model.tabular import TabularSpec
from trainer.signature import Block, Signature, TableInputs

FOLDS, ROWS, IDS = 3, 900, 40
TABLE = TableInputs((Block("number", 4), Block("category", 10), Block("embedding", 1, rows=IDS)))
OUTPUTS = {"regression": 1, "classification": 3, "multilabel": 2}


def table(task, seed=0):
    """The label goes by a sharp corner of the first two numbers, and by the id."""
    random = np.random.default_rng(seed)
    numbers, ids = random.normal(size=(ROWS, 4)), random.integers(1, IDS, size=ROWS)
    inputs = np.c_[numbers, np.eye(10)[random.integers(10, size=ROWS)], ids].astype(np.float32)
    corner, odd = (numbers[:, 0] > 0.3) & (numbers[:, 1] < 0.5), ids % 2
    targets = {
        "regression": (2 * corner + odd).astype(np.float32),
        "classification": np.where(corner, 2, odd),
        "multilabel": np.c_[corner, odd].astype(np.float32),
    }[task]
    return FoldedExamples(inputs, targets, np.ones(ROWS, np.float32), np.arange(ROWS) % FOLDS)


def fitted(task, examples, trees=40):
    spec = TabularSpec(trees=trees, width=4)
    signature = Signature(TABLE, task, OUTPUTS[task], ROWS, folds=FOLDS)
    model = build_model(spec, signature, design_model(spec, signature), seed=0).eval()
    model.fit_to(examples, seed=0)
    with torch.no_grad():
        model.load_state_dict(model.calibration(model, examples, "cpu"), strict=False)
    return model


@torch.no_grad()
def share_right(model, task, examples):
    outputs = model(torch.from_numpy(examples.inputs)).mean(dim=1).numpy()
    answers = {
        "regression": outputs[:, 0].round(),
        "classification": outputs.argmax(axis=1),
        "multilabel": outputs > 0,
    }[task]
    return (answers == examples.targets).mean()


@pytest.mark.parametrize("task", OUTPUTS)
def test_trees_find_steps_and_ids_and_outweigh_untrained_networks(task):
    model = fitted(task, table(task))
    assert share_right(model, task, table(task, seed=1)) > 0.97
    relevance = model.columns.relevance[:, -4:]
    assert relevance[:, :2].min() > 2 * relevance[:, 2:].max()


def test_a_row_of_no_weight_teaches_nothing():
    true = table("regression")
    spoilt = np.arange(ROWS) % 4 == 0
    examples = replace(true, targets=true.targets + 50 * spoilt, weights=true.weights * ~spoilt)
    assert share_right(fitted("regression", examples), "regression", table("regression", 1)) > 0.95


@torch.no_grad()
def test_a_folds_trees_do_not_depend_on_its_labels():
    examples = table("regression")
    changed = replace(examples, targets=examples.targets + 0.3 * (examples.folds == 1))
    inputs = torch.from_numpy(examples.inputs)
    one, other = (fitted("regression", each, 8).fitted.trees for each in (examples, changed))
    assert torch.equal(one(inputs, 1, False), other(inputs, 1, False))
    assert not torch.equal(one(inputs, 0, False), other(inputs, 0, False))


@torch.no_grad()
def test_random_labels_are_not_learnt_out_of_fold():
    examples = table("regression")
    examples = replace(examples, targets=np.random.default_rng(5).normal(size=ROWS))
    model, inputs = fitted("regression", examples), torch.from_numpy(examples.inputs)
    scored = [model(inputs[fold::FOLDS], fold_member=fold)[:, 0].numpy() for fold in range(FOLDS)]
    errors = np.stack(scored, axis=1).ravel() - examples.targets
    assert 0.99 < errors.std() / examples.targets.std() < 1.02
    assert not model.fitted.repeats.shares.any()


def test_a_rows_statistic_leaves_out_its_own_fold():
    codes, folds = np.arange(60) // 6, np.arange(60) % 3
    targets = (codes % 2 + np.zeros((1, 60))).astype(np.float32)

    def own(targets):
        examples = Labelled("regression", codes, targets, np.ones(60), folds)
        return target_statistics(codes, 10, examples, fold=0, outputs=1)[1][0]

    swapped = targets.copy()
    swapped[0, [1, 7]] = swapped[0, [7, 1]]  # both in fold 1, so the mean stays
    assert own(swapped)[[1, 4]] == pytest.approx(own(targets)[[1, 4]], abs=0.1)
    assert own(swapped)[2] > own(targets)[2] + 0.3


@pytest.mark.parametrize("task", OUTPUTS)
def test_rows_that_recur_are_remembered_but_never_out_of_fold(task):
    examples, cases = table(task), np.arange(ROWS) % 150  # so copies share a fold
    unrelated = table(task, seed=2).targets
    examples = replace(examples, inputs=examples.inputs[cases], targets=unrelated[cases])
    model = fitted(task, examples, trees=5)
    assert share_right(model, task, examples) == 1
    inputs, new = (torch.from_numpy(each.inputs) for each in (examples, table(task, seed=3)))
    with_memory = model(new), model(inputs, fold_member=0)
    model.fitted.repeats = None
    assert torch.equal(model(new), with_memory[0])
    assert torch.equal(model(inputs, fold_member=0), with_memory[1])


@pytest.mark.parametrize("seed", range(10))
def test_a_threshold_parts_the_values_as_their_bins_do(seed):
    random = np.random.default_rng(seed)
    values = random.choice(random.normal(size=4 ** (seed % 6)), 2000).astype(np.float32)
    values[0] = np.nextafter(values[1], np.float32(9))
    bins, edges = binned(values)
    assert np.array_equal(bins > np.arange(256)[:, None], values > edges[:, None])


def test_stacking_drops_a_useless_model_and_cools_an_overconfident_one():
    random = np.random.default_rng(0)
    logits = random.normal(size=(3, 6000))
    targets = np.eye(3)[(logits + random.gumbel(size=logits.shape)).argmax(axis=0)].T
    examples = Labelled("classification", logits, targets, np.ones(6000), np.arange(6000) % 2)
    weights = stacking_weights(
        np.stack([20 * logits, 5 * random.normal(size=(3, 6000))]), examples, 2
    )
    assert weights == pytest.approx(np.array([[1 / 20, 0]] * 2), abs=0.01)
    assert weights.min() >= 0
