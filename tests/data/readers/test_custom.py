"""How a `data._target_` is split and read."""

import os
import time

import numpy as np
import pytest
import torch

from tests.data.readers import datasets
from trainer.data import Preprocessing, open_rows, prepare, read_examples
from trainer.data.sources import user_dataset
from trainer.engine.feed import Feed
from trainer.engine.order import PADDING, Division
from trainer.errors import InputError
from trainer.schema.data import ArraysSpec
from trainer.schema.data.custom import CustomDataSpec
from trainer.schema.execution import SinkSpec
from trainer.schema.task.base import LabelRequest

ROWS = np.arange(20)


def spec_of(name, args=(), **keys):
    return CustomDataSpec(target=f"{datasets.__name__}.{name}", args=dict(args), **keys)


def visits(name="Visits", args=(), **keys):
    return prepare(spec_of(name, args, label="outcome", **keys), keep_integers=True)


def readings(log):
    return [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def test_fields_keep_their_names_and_types():
    dataset = visits(weight="trust")
    info = Preprocessing.parse(dataset.preprocessing.model_dump_json(), "saved").info
    kinds = {name: field.dtype for name, field in info.inputs.items()}
    assert kinds == {"signal": "float32", "code": "int64", "mask": "bool"}
    assert (info.target.field, info.weight) == ("outcome", "trust")
    assert info.target.classes == ["healthy", "unwell"] and info.target.counts == [16, 16]
    taken, indices = dataset.train.take(ROWS), dataset.train.origins[ROWS]
    assert (taken["code"] == 2**40 + indices).all() and (taken["outcome"] == indices % 2).all()
    assert taken["trust"] == pytest.approx(indices / 10)
    assert any("site" in notice for notice in dataset.notices)


def test_groups_times_and_folds_name_fields():
    by_site = visits(group="site")
    assert not {*by_site.train.origins // 4} & {*by_site.valid.origins // 4}
    assert visits(time="day").valid.origins.tolist() == list(range(32, 40))
    folds = [visits(group="site", folds=5, fold=at).valid.origins for at in range(5)]
    assert sorted(np.concatenate(folds)) == list(range(40))


def test_an_example_depends_on_its_index_and_key_alone():
    keys, source = ROWS + 100, visits(readers=3).train
    state = torch.get_rng_state(), np.random.get_state()[1]
    expected, fixed = source.take(ROWS, keys), source.take(ROWS)
    assert (
        torch.equal(torch.get_rng_state(), state[0])
        and (np.random.get_state()[1] == state[1]).all()
    )
    for other in (fixed, source.take(ROWS, keys + 50)):
        assert (other["signal"] != expected["signal"]).all()
    source.start_readers()
    draw = np.random.default_rng(0)
    for size in (1, 7, 300):
        rows = draw.integers(20, size=size)
        for taken, known in (source.take(rows, keys[rows]), expected), (source.take(rows), fixed):
            np.testing.assert_equal(taken, {name: array[rows] for name, array in known.items()})


def test_padding_is_read_once_and_the_first_block_is_one_step(tmp_path):
    source = visits(args={"log": str(log := tmp_path / "log")}).train
    feed = Feed(source, Division(8, 8), SinkSpec(), torch.device("cpu"))

    def plan(steps):
        keys = np.tile([1, 2] + [PADDING] * 6, (len(steps), 1))
        return np.tile([3, 5], (len(steps), 4)), keys

    feed.follow(plan, last_step=1000)
    log.unlink()
    assert feed.load(1) == range(1, 2) and len(readings(log)) == 4
    assert feed.tables["code"][:8].tolist() == (2**40 + source.origins[[3, 5] * 4]).tolist()


def test_readers_are_other_processes_and_end_with_their_source(tmp_path):
    source = visits(args={"log": str(log := tmp_path / "log")}).train
    log.unlink()
    source.start_readers()
    source.take(ROWS)
    readers = {pid for pid, _ in readings(log)}
    assert len(readers) == 2 and os.getpid() not in readers
    del source
    for pid in readers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_a_slow_start_is_shared_out_to_the_same_result(tmp_path, monkeypatch):
    expected = visits().preprocessing
    monkeypatch.setattr("trainer.data.readers.custom._SECONDS_IN_PLACE", -time.time())
    assert visits(args={"log": str(tmp_path / "log")}).preprocessing == expected
    assert len({pid for pid, _ in readings(tmp_path / "log")}) == 3


def test_read_labels_spares_the_start_most_examples(tmp_path):
    dataset = visits("Labelled", {"size": 2000, "log": str(tmp_path / "log")})
    assert len(readings(tmp_path / "log")) < 250
    assert (dataset.valid.origins == visits(args={"size": 2000}).valid.origins).all()


@pytest.mark.parametrize("held", [2**24, 100])
def test_a_mask_is_augmented_with_its_picture(monkeypatch, held):
    monkeypatch.setattr(user_dataset, "_MOST_LABEL_VALUES", held)
    dataset = prepare(spec_of("Masks", label="mask"))
    target = dataset.preprocessing.info.target
    assert (target.shape, target.classes) == ((40, 40), ["0", "1", "2"])
    assert ("mask" in dataset.train.arrays) == (held > 100)
    one, other = (dataset.train.take(ROWS[:8], ROWS[:8] + shift) for shift in (0, 8))
    assert (one["mask"] == one["picture"]).all() and (one["mask"] != other["mask"]).any()
    assert dataset.train.fields["mask"].shape == (40, 40)


def test_pairs_give_what_the_same_arrays_give(tmp_path):
    x, y = map(np.array, zip(*datasets.pairs(), strict=True))
    np.savez(tmp_path / "same.npz", x=x, y=y)
    streamed = prepare(spec_of("pairs"))
    held = prepare(ArraysSpec(path=str(tmp_path / "same.npz"), normalize=False))
    assert streamed.train.streamed and streamed.preprocessing.copies_together
    for one, other in (streamed.train, held.train), (streamed.valid, held.valid):
        np.testing.assert_equal(one.take(slice(None)), other.take(slice(None)))


def test_pairs_with_a_generator_of_their_own_are_read_once():
    dataset = prepare(spec := spec_of("OwnGenerator"))
    assert "read only once" in dataset.notices[0]
    drawn = np.random.default_rng(0).normal(size=(20, 3)).astype(np.float32)
    for source in dataset.train, prepare(spec, fitted=dataset.preprocessing).train:
        np.testing.assert_equal(source.take(slice(None))["inputs"], drawn[source.origins])


def test_a_resume_refuses_other_examples(monkeypatch):
    fitted, examples = prepare(spec := spec_of("pairs")).preprocessing, datasets.pairs()
    assert prepare(spec, fitted=fitted).preprocessing == fitted
    examples[23][0][0] += 1e-3
    monkeypatch.setattr(datasets, "pairs", lambda: examples)
    with pytest.raises(InputError, match="differ from those that the run began with"):
        prepare(spec, fitted=fitted)


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        (spec_of("Visits"), "data.label: Name the field"),
        (spec_of("Visits", label="outcom"), "Did you mean"),
        (spec_of("Visits", label="outcome", group="signal"), "not one number, text or date"),
        (spec_of("Visits", label="trust", weight="trust"), "data.weight: It is the label"),
        (spec_of("Mislabelled", label="outcome"), "read_labels differs"),
        (spec_of("OwnGenerator", {"mapping": True}, label="y"), "reads differently"),
        (spec_of("pairs", label="y"), "data.label: It names a column"),
        (spec_of("pairs", {"odd": "shape"}), r"example 23, the input is float64 \[4\]"),
        (spec_of("pairs", {"odd": "infinite"}), "example 23, a value is infinite"),
        (spec_of("pairs", {"odd": "triple"}), "Example 23 has 3 parts"),
        (spec_of("pairs", {"odd": "bare"}), "Example 23 lacks the label"),
    ],
)
def test_a_wrong_dataset_is_refused(spec, words):
    with pytest.raises(InputError, match=words):
        prepare(spec)


def test_mappings_need_no_label():
    dataset = prepare(spec_of("Masks"), LabelRequest(required=False), keep_integers=True)
    assert dataset.preprocessing.info.target is None
    assert dataset.train.take(slice(2))["mask"].dtype == np.uint8


def test_later_files_have_an_array_for_each_field(tmp_path):
    fitted, file = visits(weight="trust").preprocessing, tmp_path / "later.npz"
    spec = CustomDataSpec(target="never.imported", label="outcome", weight="trust")
    fields = {"signal": np.ones((2, 3)), "code": [2**40 + 1, 7], "mask": np.ones((2, 4), int)}
    np.savez(file, **fields, outcome=["unwell", "healthy"], trust=[2, 3])
    taken = read_examples(spec, file, "input", fitted, []).take(slice(None))
    assert [taken[name].tolist() for name in ("code", "outcome", "trust")] == [
        [2**40 + 1, 7],
        [1, 0],
        [2, 3],
    ]
    for wrong, words in ({"code": [1, 2.5]}, "2.5 is none"), ({"signal": [1, 2]}, r"\[2, 3\]"):
        np.savez(file, **fields | wrong)
        with pytest.raises(InputError, match=words):
            open_rows(spec, file, "input", fitted, [])
    with pytest.raises(InputError, match="lacks"):
        read_examples(spec, file, "input", fitted, [])
