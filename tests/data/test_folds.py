"""The data of `data.fold=all`."""

import numpy as np
import pytest
from pydantic import ValidationError

from tests.data.tables import HEADER, load, refusal, sample_rows, write
from trainer.data import prepare
from trainer.errors import InputError
from trainer.schema.data import ArraysSpec, TableSpec, TextSpec
from trainer.signature import FOLD


def table(copies=1):
    rows = [[*row, f"p{at % 17}"] for at, row in enumerate(sample_rows(60))]
    return [[*HEADER, "patient"], *rows * copies]


@pytest.mark.parametrize(
    ("copies", "options"), [(1, {}), (1, {"group": "patient"}), (3, {}), (1, {"split_seed": 4})]
)
def test_its_folds_are_those_of_single_runs(tmp_path, copies, options):
    options = {"test": 0.2, "folds": 4, **options}
    bag = load(tmp_path, table(copies), fold="all", **options)
    assert bag.preprocessing.folds == bag.preprocessing.signature.folds == 4
    assert bag.preprocessing.copies_together == (copies > 1)
    assert bag.valid.origins.tolist() == bag.train.origins.tolist()
    for fold in range(4):
        single = load(tmp_path, table(copies), fold=fold, **options)
        own = bag.train.origins[bag.train.take(slice(None))[FOLD] == fold]
        assert own.tolist() == single.valid.origins.tolist()
        assert bag.test.origins.tolist() == single.test.origins.tolist()
    assert FOLD not in bag.test.fields


def test_a_tiny_table_gets_fewer_folds_unless_their_number_is_set(tmp_path):
    tiny = {"x": [0.5, 1.5, 2.5], "kind": ["a", "b", "a"]}
    assert sorted(load(tmp_path, tiny, fold="all").train.folds) == [0, 1, 2]
    assert "too few for 5" in refusal(tmp_path, tiny, fold="all", folds=5)["data.folds"]


def test_a_resume_refuses_other_folds(tmp_path):
    fitted = load(tmp_path, table(), fold="all").preprocessing
    assert load(tmp_path, table(), fold="all", fitted=fitted).preprocessing == fitted
    assert "other rows" in str(refusal(tmp_path, table(), fold="all", split_seed=1, fitted=fitted))


def test_another_test_set_is_blamed_alone(tmp_path):
    fitted = load(tmp_path, table(), fold="all", test=0.2).preprocessing
    assert [*refusal(tmp_path, table(), fold="all", test=0.3, fitted=fitted)] == ["data.test"]


def test_copies_in_groups_of_different_folds_are_counted(tmp_path):
    x = [1.25, 1.25, 2.5, 2.5, 3.75, 4.5, 5.25, 6.5]
    content = {"x": x, "g": list("abccdefg"), "kind": list("nynynyny")}
    assert load(tmp_path, content, fold="all", folds=7, group="g").seen == {"data.valid": 2}


def test_the_datas_own_validation_part_is_left_out(tmp_path):
    x, y = np.random.default_rng(0).normal(size=(20, 3)), np.arange(20) % 2
    np.savez(path := tmp_path / "a.npz", x_train=x, y_train=y, x_val=x[:4] + 1, y_val=y[:4])
    assert prepare(ArraysSpec(path=str(path))).has_own_valid
    bag = prepare(ArraysSpec(path=str(path), fold="all"))
    assert len(bag.valid) == 20
    assert any("validation part of data.path is left out" in notice for notice in bag.notices)


def test_what_cannot_have_it_is_refused(tmp_path):
    for options, reason in ({"time": "day"}, "the future"), ({"valid": 0.1}, "Leave out"):
        with pytest.raises(ValidationError, match=reason):
            TableSpec(fold="all", **options)
    with pytest.raises(InputError, match="language model"):
        prepare(TextSpec(path=str(write(tmp_path, "some text. " * 99, "a.txt")), fold="all"))
    one_weight = {"x": [0.5, 1.5, 2.5, 3.5], "w": [1, 0, 0, 0], "kind": list("abab")}
    assert "Only one fold" in refusal(tmp_path, one_weight, fold="all", weight="w")["data.weight"]
