"""Copies of an example stay on one side of a random split, and are counted in a chosen one."""

import numpy as np
import pytest

from tests.data.pictures import classes, prepared, save
from tests.data.tables import content, load, refusal, write
from tests.launcher import train
from tests.support import summary
from trainer.data import cache, prepare
from trainer.data.holdout import split_rows
from trainer.schema.data import ArraysSpec, TableSpec, TextSpec
from trainer.signature import INPUTS, TARGET

WORDS = ["amber", "birch", "cedar", "dune", "elm", "fern", "gorse", "heath", "iris", "juniper"]


def measurements(draw, count, width=4):
    return {f"m{at}": draw.normal(size=count).round(2) for at in range(width)}


def sentences(draw, count):
    return np.array([" ".join(draw.choice(WORDS, 7)) for _ in range(count)])


def answers(draw, count, width=16):
    return {f"q{at}": draw.choice(["agree", "object"], count) for at in range(width)}


def repeated(draw, columns, times=4):
    """The columns with each row several times and a label, and which row each is a copy of."""
    count = len(next(iter(columns.values())))
    source = draw.permutation(np.arange(count).repeat(times))
    columns = columns | {"kind": draw.choice(["cat", "dog"], count)}
    return {name: values[source] for name, values in columns.items()}, source


def sides(dataset, source, first_line=2):
    splits = filter(None, (dataset.train, dataset.valid, dataset.test))
    return [set(source[split.origins - first_line]) for split in splits]


def assert_apart(dataset, source, first_line=2):
    found = sides(dataset, source, first_line)
    assert len(found) > 1
    assert sum(map(len, found)) == len(set(source))


def assert_plain_split(dataset, labels):
    strata = np.unique(labels, return_inverse=True)[1]
    assert (dataset.valid.origins - 2).tolist() == split_rows(strata, 0.2, 0, 0)[1].tolist()


MADE_UP = {
    "numbers": lambda draw: measurements(draw, 100),
    "one number": lambda draw: {"m": draw.normal(size=100)},
    "answers": lambda draw: answers(draw, 100),
    "sentences": lambda draw: {"text": sentences(draw, 100)},
    "a copied name": lambda draw: answers(draw, 90) | {"name": "r" + np.arange(90).astype(str)},
}


@pytest.mark.parametrize("inputs", MADE_UP)
@pytest.mark.parametrize("seed", range(3))
def test_copies_of_a_row_stay_in_one_split_and_a_resume_finds_it_again(tmp_path, inputs, seed):
    draw = np.random.default_rng(seed)
    table, source = repeated(draw, MADE_UP[inputs](draw))
    dataset = load(tmp_path, table, test=0.1)
    assert_apart(dataset, source)
    assert len(dataset.valid) == pytest.approx(len(source) / 5, abs=4)
    assert any("Copies are kept in one split" in notice for notice in dataset.notices)
    again = load(tmp_path, table, test=0.1, fitted=dataset.preprocessing)
    assert content(again.valid) == content(dataset.valid)


def test_an_id_a_label_or_a_spelling_does_not_tell_copies_apart(tmp_path):
    draw = np.random.default_rng(0)
    table, source = repeated(draw, measurements(draw, 100) | answers(draw, 100, 1))
    table |= {"id": np.arange(400), "ticket": [f"t{at}" for at in range(400)]}
    table["kind"] = draw.choice(["cat", "dog"], 400)
    table["m0"] = [f"{value:.{2 + at % 3}f}" for at, value in enumerate(table["m0"])]
    table["q0"] = [text.upper() if at % 2 else text for at, text in enumerate(table["q0"])]
    assert_apart(load(tmp_path, table), source)


def test_repeated_sentences_are_read_as_text(tmp_path):
    draw = np.random.default_rng(0)
    table, _ = repeated(draw, {"text": sentences(draw, 80)})
    assert "1 text column: text" in load(tmp_path, table).describe()


def test_folds_keep_copies_together_and_validate_on_every_row_once(tmp_path):
    draw = np.random.default_rng(0)
    table, source = repeated(draw, measurements(draw, 60), times=draw.integers(1, 6, 60))
    folds = [load(tmp_path, table, folds=3, fold=fold) for fold in range(3)]
    for dataset in folds:
        assert_apart(dataset, source)
    lines = np.concatenate([dataset.valid.origins for dataset in folds])
    assert sorted(lines - 2) == list(range(len(source)))


def test_an_oversampled_class_is_in_both_sets_with_other_examples(tmp_path):
    draw = np.random.default_rng(0)
    table, source = repeated(draw, measurements(draw, 310), times=[30] * 10 + [1] * 300)
    table["kind"] = np.where(source < 10, "rare", "usual")
    dataset = load(tmp_path, table)
    assert_apart(dataset, source)
    assert np.bincount(dataset.valid.arrays[TARGET]).tolist() == [60, 60]


@pytest.mark.parametrize("seed", range(5))
def test_a_very_common_row_does_not_crowd_out_the_validation_set(tmp_path, seed):
    draw = np.random.default_rng(seed)
    table, source = repeated(draw, measurements(draw, 51, 12), times=[40] + [1] * 50)
    trained, held_out = sides(load(tmp_path, table, split_seed=seed), source)
    assert (0 in trained, len(trained), len(held_out)) == (True, 41, 10)


def cities(draw):
    city = draw.integers(120, size=1500)
    return {
        name: [f"{name}{at}" for at in city // per] for name, per in [("city", 1), ("land", 30)]
    }


FEW_VALUES = {
    "none repeats": lambda draw: measurements(draw, 300),
    "three answers": lambda draw: answers(draw, 300, 3),
    "nine answers": lambda draw: answers(draw, 600, 9),
    "ages and sexes": lambda draw: {"age": draw.integers(18, 80, 500)} | answers(draw, 500, 1),
    "one rounded number": lambda draw: measurements(draw, 400, 1),
    "one-hot": lambda draw: dict(
        zip(WORDS, np.eye(10)[:, draw.integers(10, size=90)], strict=True)
    ),
    "a city and its land": cities,
}


@pytest.mark.parametrize("inputs", FEW_VALUES)
@pytest.mark.parametrize("seed", range(3))
def test_rows_that_repeat_by_chance_are_split_one_by_one(tmp_path, inputs, seed):
    draw = np.random.default_rng(seed)
    table = FEW_VALUES[inputs](draw)
    table["kind"] = draw.choice(["cat", "dog"], len(next(iter(table.values()))))
    assert_plain_split(load(tmp_path, table), table["kind"])


def test_too_few_different_rows_are_refused(tmp_path):
    table, source = repeated(draw := np.random.default_rng(0), measurements(draw, 3, 8), times=2)
    table["kind"] = source
    assert "copies of only 3" in refusal(tmp_path, table)["data.valid"]


def test_a_chosen_split_stands_and_its_copies_are_counted(tmp_path):
    draw = np.random.default_rng(0)
    table, source = repeated(draw, measurements(draw, 50), times=2)
    table["site"] = np.arange(100)
    for key in ("group", "time"):
        dataset = load(tmp_path, table, ignore=["site"], **{key: "site"})
        trained, _ = sides(dataset, source)
        shared = sum(row in trained for row in source[dataset.valid.origins - 2])
        assert dataset.seen == {"data.valid": shared} != {"data.valid": 0}


def test_the_run_and_its_summary_count_the_copies_in_held_out_files(tmp_path):
    draw = np.random.default_rng(0)
    table, _ = repeated(draw, measurements(draw, 80), times=1)
    for name, rows in {"a": slice(60), "b": slice(53, 70), "c": slice(70, 80)}.items():
        write(tmp_path, {column: cells[rows] for column, cells in table.items()}, f"{name}.csv")
    files = "data.path=a.csv", "data.valid=b.csv", "data.test=c.csv"
    done = train(*files, "data.label=kind", "steps=2", "run_dir=run", cwd=tmp_path)
    assert "7 of the 17 validation examples are also training examples" in done.stdout
    assert summary(tmp_path / "run")["also_in_training"] == {"valid": 7, "test": 0}


def test_a_held_out_file_is_compared_by_the_training_files_date_order(tmp_path):
    days = {"day": [f"{day:02}/03/2024" for day in range(1, 29)], "kind": ["cat", "dog"] * 14}
    valid = write(tmp_path, {name: cells[:6] for name, cells in days.items()}, "valid.csv")
    spec = TableSpec(path=str(write(tmp_path, days)), valid=str(valid), label="kind")
    assert prepare(spec).seen == {"data.valid": 6}


def test_copies_of_a_text(tmp_path):
    draw = np.random.default_rng(0)
    table, source = repeated(draw, {"text": sentences(draw, 50)})
    table["text"] = [t.title().replace(" ", "  ", at % 2) for at, t in enumerate(table["text"])]
    spec = TextSpec(path=str(write(tmp_path, table)), label="kind")
    dataset = prepare(spec)
    assert_apart(dataset, source)
    assert content(prepare(spec, fitted=dataset.preprocessing).valid) == content(dataset.valid)
    assert prepare(spec.model_copy(update={"valid": spec.path})).seen == {"data.valid": 200}


@pytest.mark.parametrize("shape", [(5,), (9, 9), (5000,)])
def test_copies_in_an_array(tmp_path, shape):
    draw = np.random.default_rng(0)
    source = draw.permutation(np.arange(40).repeat(3))
    x = draw.normal(size=(40, *shape)).astype(np.float32)[source]
    np.savez(tmp_path / "a.npz", x=x, y=draw.normal(size=120))
    spec = ArraysSpec(path=str(tmp_path / "a.npz"))
    dataset = prepare(spec)
    assert_apart(dataset, source, first_line=0)
    assert dataset.train.arrays[TARGET].mean() == pytest.approx(0, abs=1e-6)
    assert content(prepare(spec, fitted=dataset.preprocessing).valid) == content(dataset.valid)
    np.savez(tmp_path / "b.npz", x=np.stack([x[0], x[1], -x[2]]).astype(">f8"), y=[0.5, 1, 2])
    held_out = spec.model_copy(update={"valid": str(tmp_path / "b.npz")})
    assert prepare(held_out).seen == {"data.valid": 2}


def test_an_array_of_few_values_is_split_one_by_one(tmp_path):
    x = np.random.default_rng(0).integers(2, size=(300, 7))
    np.savez(tmp_path / "a.npz", x=x, y=x[:, 0])
    dataset = prepare(ArraysSpec(path=str(tmp_path / "a.npz")))
    assert dataset.valid.origins.tolist() == split_rows(x[:, 0], 0.2, 0, 0)[1].tolist()


@pytest.mark.parametrize("in_memory", [2**28, 0])
def test_copies_of_a_picture_in_any_format(tmp_path, monkeypatch, in_memory):
    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", in_memory)
    originals = np.random.default_rng(0).integers(256, size=(20, 6, 6, 3), dtype=np.uint8)
    for at, pixels in enumerate(originals):
        for suffix in ("bmp", "png", "tif"):
            save(tmp_path / "set" / "ab"[at // 10] / f"{at:02}.{suffix}", pixels)
    dataset = prepared(tmp_path / "set")
    assert_apart(dataset, np.arange(60) // 3, first_line=0)
    for split in (dataset.train, dataset.valid):
        assert np.array_equal(
            split.arrays[INPUTS], originals[split.origins // 3].transpose(0, 3, 1, 2)
        )
    again = prepared(tmp_path / "set", fitted=dataset.preprocessing)
    assert np.array_equal(again.valid.arrays[INPUTS], dataset.valid.arrays[INPUTS])


def test_pictures_in_the_folders_of_two_parts_are_counted(tmp_path):
    classes(tmp_path / "train", each=5)
    classes(tmp_path / "val", names=["dark"], each=3)
    classes(tmp_path / "val", names=["light"], each=3, seed=1)
    dataset = prepared(tmp_path)
    assert (len(dataset.train), len(dataset.valid), dataset.seen) == (10, 6, {"data.valid": 3})
