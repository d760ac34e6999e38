"""Splits by group and by time, and folds."""

import random

import numpy as np
import pytest
from pydantic import ValidationError

from tests.data.tables import assert_same_examples, load, refusal, two_kinds
from trainer.data.holdout import Folds, split_groups, split_rows, split_times
from trainer.schema.data import TableSpec


def assert_partition(parts, total):
    assert sorted(np.concatenate(parts).tolist()) == list(range(total))


@pytest.mark.parametrize("seed", range(10))
def test_folds_validate_on_every_row_once_and_share_the_test_set(seed):
    draw = np.random.default_rng(seed)
    strata, count = draw.integers(4, size=draw.integers(80, 200)), int(draw.integers(2, 7))
    folds = [split_rows(strata, Folds(count, at), 0.2, seed) for at in range(count)]
    test = split_rows(strata, 0.1, 0.2, seed)[2]
    assert_partition([test, *(valid for _, valid, _ in folds)], len(strata))
    for parts in folds:
        assert_partition(parts, len(strata))
        assert parts[2].tolist() == test.tolist()
    by_class = np.array([np.bincount(strata[valid], minlength=4) for _, valid, _ in folds])
    assert np.ptp(by_class.sum(axis=1)) <= 1
    assert np.ptp(by_class, axis=0).max() <= 2


@pytest.mark.parametrize("seed", range(10))
def test_no_group_is_divided(seed):
    groups = np.unique(np.random.default_rng(seed).integers(40, size=400), return_inverse=True)[1]
    by_fraction = split_groups(groups, groups % 2, 0.2, 0.1, seed)
    assert [len(rows) for rows in by_fraction[1:]] == pytest.approx([80, 40], abs=12)
    folds = [split_groups(groups, groups % 2, Folds(3, at), 0.1, seed) for at in range(3)]
    assert_partition([by_fraction[2], *(valid for _, valid, _ in folds)], 400)
    for parts in [by_fraction, *folds]:
        assert_partition(parts, 400)
        assert sum(len(set(groups[rows])) for rows in parts) == len(set(groups))


@pytest.mark.parametrize("seed", range(10))
def test_training_comes_before_validation_and_that_before_the_test(seed):
    times = np.random.default_rng(seed).integers(60, size=400).astype(float)
    by_fraction = split_times(times, 0.2, 0.1)
    assert_partition(by_fraction, 400)
    assert [len(rows) for rows in by_fraction[1:]] == pytest.approx([80, 40], abs=10)
    folds = [split_times(times, Folds(3, at), 0.1) for at in range(3)]
    assert_partition([folds[0][0], *(valid for _, valid, _ in folds), by_fraction[2]], 400)
    assert [len(train) for train, _, _ in folds] == pytest.approx([90, 180, 270], abs=15)
    for train, valid, test in [by_fraction, *folds]:
        assert times[train].max() < times[valid].min() <= times[valid].max() < times[test].min()


DRAW = random.Random(0)
TABLE = {
    "patient": [DRAW.choice("pP") + str(at // 4) for at in range(40)],
    "day": [f"2024-{12 - at // 4:02}-01" for at in range(40)],
    "x": [DRAW.random() for _ in range(40)],
    "kind": two_kinds(40),
}


def test_a_table_is_split_by_group(tmp_path):
    dataset = load(tmp_path, TABLE, group="patient")
    assert sorted(np.bincount((dataset.valid.origins - 2) // 4, minlength=10))[-3:] == [0, 4, 4]
    assert dataset.preprocessing.features.identifiers == ["patient"]
    again = load(tmp_path, TABLE, group="patient", fitted=dataset.preprocessing)
    assert_same_examples(again, dataset)


def test_a_table_is_split_by_time(tmp_path):
    dataset = load(tmp_path, TABLE, time="day", test=0.1)
    assert dataset.test.origins.tolist() == [2, 3, 4, 5]
    assert dataset.valid.origins.tolist() == list(range(6, 14))


@pytest.mark.parametrize(
    ("change", "options", "subject", "words"),
    [
        ({}, {"group": "patent"}, "data.group", 'Did you mean "patient"?'),
        ({}, {"group": "kind"}, "data.group", "It is the label"),
        ({}, {"group": "patient", "folds": 11}, "data.folds", "10 groups are too few"),
        ({}, {"time": "day", "folds": 10}, "data.time", "too few"),
        ({}, {"time": "patient"}, 'table.csv, line 2, column "patient"', "is not a date"),
        ({"patient": ["a"] * 40}, {"group": "patient"}, "data.group", "too few"),
        ({"day": [1] * 40}, {"time": "day", "test": 0.1}, "data.time", "too few"),
        ({"day": [*range(39), "NA"]}, {"time": "day"}, 'table.csv, line 41, column "day"', "needs"),
    ],
)
def test_an_impossible_split_is_refused(tmp_path, change, options, subject, words):
    assert words in refusal(tmp_path, TABLE | change, **options)[subject]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fold": 1}, "data.folds=5"),
        ({"folds": 5, "fold": 5}, "from 0 to 4"),
        ({"folds": 5, "valid": 0.1}, "Leave out data.valid"),
        ({"group": "a", "time": "b"}, "one of the two"),
        ({"group": "a", "valid": "valid.csv"}, "needs a fraction"),
    ],
)
def test_keys_that_would_be_ignored_are_refused(options, words):
    with pytest.raises(ValidationError, match=words):
        TableSpec(**options)
