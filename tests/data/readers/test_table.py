"""Columns, labels, splits and the saved preprocessing."""

import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from tests import support
from tests.data.tables import (
    HEADER,
    as_text,
    assert_same_examples,
    load,
    read_inputs,
    refusal,
    sample_rows,
    two_kinds,
    write,
)
from trainer.data import Preprocessing, prepare
from trainer.data.columns import matrix
from trainer.data.columns.category import MAX_CATEGORIES
from trainer.data.holdout import _random_keys, split_rows
from trainer.errors import InputError
from trainer.schema.data import TableSpec
from trainer.signature import INPUTS, TARGET

ROWS = sample_rows()
TABLE = [HEADER, *ROWS]


def test_inputs_are_what_one_would_compute_by_hand(tmp_path):
    columns = {"x": [1, 3, "", 8], "c": ["b", "a", "b", "?"], "kind": two_kinds(4)}
    train = load(tmp_path, columns, valid=0.0).train
    z = (np.array([1, 3, 3, 8]) - 4) / np.std([1, 3, 8])
    expected = np.column_stack([[0, 1, 0, 0], [1, 0, 1, 0], [0, 0, 0, 1], z, [0, 0, 1, 0]])
    np.testing.assert_allclose(train.arrays[INPUTS], expected, rtol=1e-6)
    assert (train.arrays[INPUTS].dtype, train.arrays[TARGET].dtype) == (np.float32, np.int64)
    assert train.arrays[TARGET].tolist() == [0, 1, 0, 1]
    assert train.origins.tolist() == [2, 3, 4, 5]


def test_held_out_rows_do_not_reach_the_preprocessing(tmp_path):
    before = load(tmp_path, TABLE, test=0.2)
    rows = [list(row) for row in TABLE]
    for line in [*before.valid.origins, *before.test.origins]:
        rows[line - 1][:3] = ["", "99", "Elsewhere"]
    after = load(tmp_path, rows, test=0.2)
    assert after.preprocessing.features == before.preprocessing.features
    assert not np.array_equal(after.valid.arrays[INPUTS], before.valid.arrays[INPUTS])


def test_without_normalizing_numbers_are_fed_as_they_are(tmp_path):
    columns = {"b": [0.0625, 1e9], "kind": two_kinds(2), "a": [-3, -3]}
    train = load(tmp_path, columns, valid=0.0, normalize=False).train
    assert train.arrays[INPUTS].tolist() == [[0.0625, -3], [1e9, -3]]


@pytest.mark.parametrize("usual", [list(range(199)), [0] * 194 + [1, 2, 3, 4, 5]])
def test_one_wild_value_does_not_flatten_its_column(tmp_path, usual):
    dataset = load(tmp_path, {"x": [*usual, 1e30], "kind": two_kinds(200)}, valid=0.0)
    assert np.ptp(dataset.train.arrays[INPUTS][:-1]) > 3
    assert np.abs(dataset.train.arrays[INPUTS]).max() <= 12
    assert '"1e+30", line 201' in dataset.notices[0]


def test_constant_and_nearly_constant_columns_stay_small(tmp_path):
    columns = {"flat": [0.1] * 1000, "rare": [0] * 999 + [1], "kind": two_kinds(1000)}
    fitted = load(tmp_path, columns, valid=0.0).preprocessing
    new = write(tmp_path, {"flat": [0.1, 16], "rare": [1, 16]}, "new.csv")
    inputs, _ = read_inputs(TableSpec(), new, "input", fitted, [])
    assert inputs[:, 0].tolist() == [0, 0]
    np.testing.assert_allclose(inputs[:, 1], [6, 12], atol=0.01)


def test_identifiers_are_left_out_unless_declared(tmp_path):
    columns = {
        "CustomerId": list(range(300)),
        "remark": [f"note-{at}" for at in range(300)],
        "paid": list(range(300)),
        "zip": [75001, 13001, 69001] * 100,
        "kind": two_kinds(300),
    }
    dataset = load(tmp_path, columns)
    assert dataset.preprocessing.features.unused == ["CustomerId", "remark"]
    assert dataset.preprocessing.signature.inputs.shape == (2,)
    assert "data.columns.remark=category" in dataset.notices[1]

    kinds = {"CustomerId": "number", "remark": "category", "zip": "category"}
    declared = load(tmp_path, columns, columns=kinds)
    widths = [encoder.width for encoder in declared.preprocessing.features.encoders]
    assert widths == [1, 1, MAX_CATEGORIES + 1, 3]
    assert declared.valid.arrays[INPUTS][:, 2 + MAX_CATEGORIES].all()


def test_spellings_are_merged_aloud_unless_declared(tmp_path):
    columns = {"x": list(range(6)), "kind": ["Co", "Co", "CO", "CO", "Co", "Fe"]}
    merged = load(tmp_path, columns, valid=0.0)
    assert merged.preprocessing.classes == ["Co", "Fe"]
    assert '"CO" is read as "Co"' in merged.notices[0]
    apart = load(tmp_path, columns, valid=0.0, columns={"kind": "category"})
    assert apart.train.arrays[TARGET].tolist() == [1, 1, 0, 0, 1, 2]


@pytest.mark.parametrize(
    ("name", "values", "task", "classes"),
    [
        ("y", [10, 2, "2.0", 9] * 10, "auto", ["2", "9", "10"]),
        ("y", ["a", "A", "None", "-"] * 10, "auto", ["-", "A", "None", "a"]),
        ("y", ["007", "010"] * 20, "auto", ["007", "010"]),
        ("y", [2**53, 2**53 + 1] * 20, "classification", [str(2**53), str(2**53 + 1)]),
        ("y", [0.5, 1.5] * 20, "classification", ["0.5", "1.5"]),
        ("y", [1, 2, 2, "3+"] * 10, "classification", ["1", "2", "3+"]),
        ("class", list(range(30)) * 3, "auto", [str(value) for value in range(30)]),
        ("age", list(range(30)) * 3, "auto", None),
        ("y", [0.5, 1.5, 2.5, 3] * 10, "auto", None),
        ("y", list(range(100, 1100, 100)), "auto", None),
        ("y", [0, 1] * 20, "regression", None),
    ],
)
def test_the_task_follows_the_label(tmp_path, name, values, task, classes):
    dataset = load(tmp_path, {"x": list(range(len(values))), name: values}, name, task)
    assert dataset.preprocessing.classes == classes
    assert dataset.label_kind == ("classification" if classes else "regression")
    assert (name if task == "auto" else "task.type") in dataset.task_reason


def test_a_declared_category_may_be_spelt_like_a_missing_cell(tmp_path):
    columns = {"x": [1, 2, 3, 4], "kind": ["NA", "EU", "", "NA"]}
    dataset = load(tmp_path, columns, valid=0.0, columns={"kind": "category"})
    assert dataset.preprocessing.classes == ["EU", "NA"]
    assert dataset.train.arrays[TARGET].tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("labels", "task", "words"),
    [
        (["1.1", "1.10", "1.2", "1.2"], "classification", "1.10 joined the class"),
        ([1, 2.5, 3, 4, 5, 1e9], "regression", 'line 7, column "kind": the label "1000000000.0"'),
    ],
)
def test_a_doubtful_label_gets_a_notice(tmp_path, labels, task, words):
    columns = {"x": list(range(len(labels))), "kind": labels}
    (notice,) = load(tmp_path, columns, task=task, valid=0.0).notices
    assert words in notice


def test_regression_targets_are_standardized_by_the_training_rows(tmp_path):
    dataset = load(tmp_path, TABLE, label="body_mass")
    fitted, targets = dataset.preprocessing, dataset.train.arrays[TARGET]
    assert targets.dtype == np.float32
    np.testing.assert_allclose([targets.mean(), targets.std()], [0, 1], atol=1e-6)
    restored = dataset.valid.arrays[TARGET] * fitted.label.scale + fitted.label.mean
    np.testing.assert_allclose(
        restored, [int(TABLE[n - 1][0]) for n in dataset.valid.origins], 1e-6
    )


def test_rows_without_a_label_are_counted(tmp_path):
    dataset = load(tmp_path, [*TABLE, [1000, 1, "Orléans", ""], [1000, 1, "Orléans", "NA"]])
    assert_same_examples(dataset, load(tmp_path, TABLE))
    assert any("2 rows without a label (NA, empty)" in notice for notice in dataset.notices)


@pytest.mark.parametrize(
    ("labels", "task", "subject", "words"),
    [
        (["cat"] * 30, "auto", "data.label", "single class"),
        ([2.5] * 30, "regression", "data.label", "single class or value"),
        ([""] * 30, "auto", "data.label", "empty"),
        ([f"r{at}" for at in range(30)], "auto", "data.label", "in every row"),
        ([f"r{at}" for at in range(1001)] * 2, "auto", "data.label", "limit is 1,000"),
        (two_kinds(30), "regression", "task.type", "needs numbers"),
        ([1, 2, "three"], "auto", 'table.csv, line 4, column "kind"', "task=classification"),
        (two_kinds(2), "auto", "data.valid", "too few to train on"),
    ],
)
def test_an_unusable_label_is_refused(tmp_path, labels, task, subject, words):
    columns = {"x": list(range(len(labels))), "kind": labels}
    assert words in refusal(tmp_path, columns, task=task)[subject]


def test_all_problems_come_at_once_with_the_nearest_names(tmp_path):
    reasons = refusal(
        tmp_path,
        [*TABLE, ["heavy", 1, "Aix", "cat"]],
        label="Kind",
        ignore=["twon"],
        columns={"lenght": "number"},
        valid=str(tmp_path / "tabel.csv"),
    )
    assert len(reasons) == 5
    assert 'Did you mean "kind"?' in reasons["data.label"]
    assert 'Did you mean "town"?' in reasons["data.ignore"]
    assert 'Did you mean "length"?' in reasons["data.columns.lenght"]
    assert 'Did you mean "table.csv"?' in reasons["data.valid"]
    assert '"heavy"' in reasons['table.csv, line 42, column "body_mass"']


def test_a_matrix_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "MAX_VALUES", 100)
    assert "limit of 100 values" in refusal(tmp_path, TABLE)["table.csv"]


def test_held_out_files_are_read_by_column_name(tmp_path):
    reordered = [[*reversed(row), "x"] for row in TABLE]
    valid = str(write(tmp_path, reordered, "valid.csv"))
    dataset = load(tmp_path, TABLE, valid=valid)
    np.testing.assert_array_equal(dataset.valid.arrays[INPUTS], dataset.train.arrays[INPUTS])
    np.testing.assert_array_equal(dataset.valid.arrays[TARGET], dataset.train.arrays[TARGET])

    write(tmp_path, [HEADER, [1000, 1, "Aix", "cow"]], "valid.csv")
    assert (
        "not a class" in refusal(tmp_path, TABLE, valid=valid)['valid.csv, line 2, column "kind"']
    )


def test_the_split_keys_are_splitmix64():
    # The published first outputs for seed 1234567.
    assert _random_keys(2, 1234567).tolist() == [6457827717110365317, 3203168211198807973]


def test_the_split_never_changes():
    _, valid, test = split_rows(np.arange(20) % 2, 0.2, 0.1, seed=0)
    assert (valid.tolist(), test.tolist()) == ([1, 2, 4, 5], [0, 3])


@pytest.mark.parametrize("seed", range(20))
def test_a_split_is_a_stratified_partition(seed):
    draw = random.Random(seed)
    sizes = [1, 2, 200, *(draw.randrange(3, 200) for _ in range(4))]
    strata = np.repeat(np.arange(len(sizes)), sizes)
    draw.shuffle(strata)
    fractions = draw.uniform(0.05, 0.4), draw.uniform(0.05, 0.4)
    train, valid, test = split_rows(strata, *fractions, seed)
    assert sorted([*train, *valid, *test]) == list(range(len(strata)))
    assert set(strata[train]) == set(strata)
    for rows, fraction in zip((valid, test), fractions, strict=True):
        assert len(rows) == round(fraction * len(strata))
        counts = Counter(strata[rows].tolist())
        assert all(abs(counts[at] - fraction * size) < 1.5 for at, size in enumerate(sizes))
    assert split_rows(strata, fractions[0], 0, seed)[1].tolist() == valid.tolist()
    assert split_rows(strata, *fractions, seed + 1)[1].tolist() != valid.tolist()


def test_a_resaved_file_is_the_same_data(tmp_path):
    first = load(tmp_path, TABLE)
    first.preprocessing.save(tmp_path / "preprocessing.json")
    fitted = Preprocessing.load(tmp_path / "preprocessing.json")
    assert fitted == first.preprocessing
    rows = [[*reversed(row), "new"] for row in [[name.upper() for name in HEADER], *ROWS]]
    again = load(tmp_path, as_text(rows, delimiter="\t").encode("utf-16"), fitted=fitted)
    assert_same_examples(again, first)


@pytest.mark.parametrize(
    ("table", "options", "key"),
    [
        (TABLE[:-1], {}, "data.path"),
        ([HEADER, *reversed(ROWS)], {}, "data.path"),
        ([*TABLE[:-1], ["1234", *ROWS[-1][1:]]], {}, "data.path"),
        ([*TABLE[:-1], [*ROWS[-1][:3], "cow"]], {}, "data.path"),
        ([row[1:] for row in TABLE], {}, "data.path"),
        (TABLE, {"valid": 0.3}, "data.valid"),
        (TABLE, {"valid": 0.0}, "data.valid"),
        (TABLE, {"test": 0.1}, "data.test"),
        (TABLE, {"task": "regression"}, "task.type"),
    ],
)
def test_other_data_is_refused_by_key_on_resume(tmp_path, table, options, key):
    fitted = load(tmp_path, TABLE).preprocessing
    subjects = refusal(tmp_path, table, fitted=fitted, **options)
    assert [subject for subject in subjects if not subject.startswith("table.csv")] == [key]


def test_a_changed_held_out_file_is_refused_on_resume(tmp_path):
    test = str(write(tmp_path, TABLE[:9], "test.csv"))
    fitted = load(tmp_path, TABLE, test=test).preprocessing
    write(tmp_path, TABLE[:8], "test.csv")
    assert list(refusal(tmp_path, TABLE, fitted=fitted, test=test)) == ["data.test"]


def test_damaged_or_newer_preprocessing_is_refused(tmp_path):
    saved = load(tmp_path, TABLE).preprocessing.model_dump()
    for text, words in [
        (json.dumps(saved | {"format": 3, "new": 1}), "has format 3"),
        (json.dumps(saved | {"label": {}}), "damaged at label"),
        (json.dumps(saved)[:50], "damaged"),
    ]:
        with pytest.raises(InputError, match=words):
            Preprocessing.load(write(tmp_path, text, "preprocessing.json"))


def test_preparing_imports_no_torch_and_survives_a_fork():
    program = f"""
import os, sys
from trainer.data import prepare
from trainer.schema.data import TableSpec
spec = TableSpec(path={str(support.DIGITS)!r}, label="label")
fitted = prepare(spec).preprocessing
assert "torch" not in sys.modules and fitted.signature.inputs.shape == (64,)
if not os.fork():
    os._exit(len(prepare(spec, fitted=fitted).valid) != 359)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


@pytest.mark.parametrize(
    ("name", "label", "rows", "classes", "width"),
    [
        ("penguins", "species", 344, ["Adelie", "Chinstrap", "Gentoo"], 15),
        ("adult", "income", 32_561, ["<=50K", ">50K"], 107),
        ("diamonds", "price", 53_940, None, 26),
    ],
)
def test_real_tables(name, label, rows, classes, width):
    dataset = prepare(TableSpec(path=str(support.shared(f"data/{name}.csv")), label=label))
    assert len(dataset.train) + len(dataset.valid) == rows
    assert dataset.preprocessing.classes == classes
    assert dataset.train.arrays[INPUTS].shape[1] == width


def test_a_table_of_free_text_alone_is_read_as_words():
    spec = TableSpec(path=str(support.shared("data/banking77.csv")), label="category")
    fitted = prepare(spec).preprocessing
    assert [block.kind for block in fitted.features.inputs.blocks] == ["words"]
    assert len(fitted.classes) == 77
