"""What the one pipeline gives every kind of data: folds, groups, times, weights, and no label."""

import numpy as np
import pyarrow as pa
import pytest

from tests.data.pictures import classes, save
from tests.data.tables import content, write
from trainer.data import Preprocessing, open_rows, prepare, prepare_like, read_examples
from trainer.errors import InputError
from trainer.schema.data import ArraysSpec, ImagesSpec, TableSpec, TextSpec
from trainer.schema.data.custom import CustomDataSpec
from trainer.schema.task.base import LabelRequest
from trainer.signature import INPUTS, TARGET, WEIGHT

COUNT = 48
DRAW = np.random.default_rng(0)
X = DRAW.normal(size=(COUNT, 3)).round(4)
COLUMNS = {
    "y": np.arange(COUNT) % 2,
    "site": np.arange(COUNT) // 4,
    "when": DRAW.permutation(COUNT),
    "w": np.arange(COUNT) / 4,
}
OPTIONAL = LabelRequest(required=False, scaled=False)


def table(folder, columns, **keys):
    path = write(folder, {"x": X[:, 0], **columns})
    return TableSpec(**{"path": str(path), "label": "y"} | keys)


def texts(folder, columns, **keys):
    path = write(folder, {"note": [f"item {at} of the list" for at in range(COUNT)], **columns})
    return TextSpec(**{"path": str(path), "label": "y", "text": "note"} | keys)


def pictures(folder, columns, **keys):
    pixels = np.random.default_rng(1).integers(256, size=(COUNT, 4, 4), dtype=np.uint8)
    names = [save(folder / f"{at}.png", each).name for at, each in enumerate(pixels)]
    path = write(folder, {"file": names, **columns})
    return ImagesSpec(**{"path": str(path), "label": "y"} | keys)


def arrays(folder, columns, **keys):
    np.savez(folder / "a.npz", **{"x": X} | columns)
    return ArraysSpec(**{"path": str(folder / "a.npz"), "label": "y"} | keys)


every_kind = pytest.mark.parametrize("kind", [table, texts, pictures, arrays])


def rows_of(source, kind):
    return source.origins - (0 if kind is arrays else 2)


def refusal(spec, *arguments):
    with pytest.raises(InputError) as caught:
        prepare(spec, *arguments)
    return str(caught.value)


def reloaded(dataset):
    return Preprocessing.parse(dataset.preprocessing.model_dump_json(), "saved")


@every_kind
def test_folds_validate_on_each_example_once(tmp_path, kind):
    folds = [prepare(kind(tmp_path, COLUMNS, folds=3, fold=at, test=0.25)) for at in range(3)]
    held_out = [folds[0].test, *(dataset.valid for dataset in folds)]
    assert sorted(np.concatenate([rows_of(each, kind) for each in held_out])) == list(range(COUNT))
    for dataset in folds:
        assert len(dataset.train) == 24 and not {*dataset.train.origins} & {*dataset.valid.origins}


@every_kind
def test_no_group_is_divided(tmp_path, kind):
    dataset = prepare(spec := kind(tmp_path, COLUMNS, group="site"))
    train, valid = ({*COLUMNS["site"][rows_of(s, kind)]} for s in (dataset.train, dataset.valid))
    assert len(valid) == 2 and not train & valid
    assert content(prepare(spec, fitted=reloaded(dataset)).valid) == content(dataset.valid)


@every_kind
def test_the_latest_examples_are_held_out(tmp_path, kind):
    dataset = prepare(kind(tmp_path, COLUMNS, time="when", valid=0.25, test=0.25))
    splits = dataset.train, dataset.valid, dataset.test
    times = [sorted(COLUMNS["when"][rows_of(each, kind)]) for each in splits]
    assert times == [list(range(24)), list(range(24, 36)), list(range(36, 48))]


def test_an_array_of_dates_is_a_time(tmp_path):
    dates = np.datetime64("2024-01-01", "ns") + COLUMNS["when"] * np.timedelta64(1, "D")
    dataset = prepare(arrays(tmp_path, COLUMNS | {"when": dates}, time="when", valid=0.25))
    assert sorted(COLUMNS["when"][dataset.valid.origins]) == list(range(36, 48))


@every_kind
def test_weights_are_a_field_and_no_input(tmp_path, kind):
    plain = prepare(kind(tmp_path, {"y": COLUMNS["y"]}))
    spec = kind(tmp_path, {"y": COLUMNS["y"], "w": COLUMNS["w"]}, weight="w")
    fitted = reloaded(dataset := prepare(spec))
    assert fitted.info.weight == WEIGHT and list(fitted.info.inputs) == [INPUTS]
    for source in (dataset.train, dataset.valid):
        assert source.fields[WEIGHT].dtype == "float32"
        assert np.array_equal(source.arrays[WEIGHT], COLUMNS["w"][rows_of(source, kind)])
    assert np.array_equal(dataset.train.arrays[INPUTS], plain.train.arrays[INPUTS])
    path = next(tmp_path.glob("*.npz"), tmp_path / "table.csv")
    assert np.array_equal(
        read_examples(spec, path, "input", fitted, []).arrays[WEIGHT], COLUMNS["w"]
    )

    kind(tmp_path, {"y": COLUMNS["y"], "w": COLUMNS["w"] + 1})
    assert "the run began with" in refusal(spec, LabelRequest(), fitted)

    kind(tmp_path, {"y": COLUMNS["y"]})
    assert list(open_rows(spec, path, "input", fitted, []).take(slice(3))) == [INPUTS]
    scored = read_examples(spec, path, "input", fitted, notices := [])
    assert (scored.arrays[WEIGHT] == 1).all() and "weighs 1" in notices[-1]


@every_kind
@pytest.mark.parametrize(
    ("value", "words"), [(-1, "negative"), (np.nan, "is missing"), (np.inf, "infinite")]
)
def test_a_bad_weight_is_refused_with_its_place(tmp_path, kind, value, words):
    weights = np.where(np.arange(COUNT) == 5, value, 1.0)
    message = refusal(kind(tmp_path, COLUMNS | {"w": weights}, weight="w"))
    assert words in message and ("index 5" if kind is arrays else "line 7") in message


@every_kind
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"weight": "y"}, "data.weight: It is the label"),
        ({"group": "y"}, "data.group: It is the label"),
        ({"group": "sites"}, 'Did you mean "site"?'),
        ({"weight": "none"}, "weighs 0"),
    ],
)
def test_a_column_that_cannot_serve_is_refused(tmp_path, kind, keys, words):
    assert words in refusal(kind(tmp_path, COLUMNS | {"none": np.zeros(COUNT)}, **keys))


@pytest.mark.parametrize("key", ["group", "time", "weight"])
def test_data_without_columns_refuses_the_keys_that_name_one(tmp_path, key):
    story = write(tmp_path, "once upon a time " * 40, "story.txt")
    for spec in (
        ImagesSpec(path=str(classes(tmp_path / "photos")), **{key: "a"}),
        TextSpec(path=str(story), **{key: "a"}),
        CustomDataSpec(target=f"{__name__}.examples", **{key: "a"}),
    ):
        assert f"data.{key}: It names a column" in refusal(spec)


def test_folders_and_datasets_get_folds(tmp_path):
    folder = str(classes(tmp_path, each=24))
    for make, keys in (
        (ImagesSpec, {"path": folder}),
        (CustomDataSpec, {"target": f"{__name__}.examples"}),
    ):
        folds = [prepare(make(folds=4, fold=at, **keys)).valid.origins for at in range(4)]
        assert sorted(np.concatenate(folds)) == list(range(COUNT))


@pytest.mark.parametrize("fold", range(3))
def test_a_fold_of_running_text_is_a_stretch_that_no_window_crosses(tmp_path, fold):
    path = write(tmp_path, "a" * 99 + "\n" + "b" * 99 + "\n" + "c" * 99 + "\n", "story.txt")
    spec = TextSpec(path=str(path), context=8, stride=3, folds=3, fold=fold)
    dataset = prepare(spec)
    train, features = dataset.train.take(slice(None)), dataset.preprocessing.features
    assert set(features.tokenizer.alphabet) == set("abc\n") - {"abc"[fold]}
    assert fold != 1 or all(len(set(row[row > 2])) == 1 for row in train[TARGET])
    lines = [set(split.locate(slice(None))[0]) for split in (dataset.train, dataset.valid)]
    assert lines == [{1, 2, 3} - {fold + 1}, {fold + 1}]
    rows = np.array([len(dataset.train) - 1, 0, 5])
    assert np.array_equal(dataset.train.take(rows)[INPUTS], train[INPUTS][rows])
    assert content(prepare(spec, fitted=reloaded(dataset)).train) == content(dataset.train)


def examples(labelled=True, ids=False):
    inputs = (X * 1e4).astype(np.int64) + 2**40 if ids else X
    return list(zip(inputs, COLUMNS["y"], strict=True)) if labelled else list(inputs)


@every_kind
def test_a_task_that_needs_no_label_gets_no_target(tmp_path, kind):
    spec = kind(tmp_path, {"w": COLUMNS["w"]}, label=None, weight="w")
    fitted = reloaded(dataset := prepare(spec, OPTIONAL))
    assert (fitted.info.target, fitted.signature.task, fitted.signature.outputs) == (
        None,
        "none",
        0,
    )
    assert list(dataset.train.fields) == [INPUTS, WEIGHT] and "label: none" in dataset.describe()
    assert content(prepare(spec, OPTIONAL, fitted).train) == content(dataset.train)
    assert content(prepare_like(fitted, spec, dataset).train) == content(dataset.train)
    path = next(tmp_path.glob("*.npz"), tmp_path / "table.csv")
    assert len(read_examples(spec, path, "input", fitted, [])) == COUNT
    assert len(open_rows(spec, path, "input", fitted, [])) == COUNT
    assert "label" in refusal(spec)


def test_a_label_that_no_key_could_name_stays_the_target(tmp_path):
    def kind_of(spec):
        return prepare(spec, OPTIONAL).label_kind

    assert kind_of(ImagesSpec(path=str(classes(tmp_path / "two")))) == "classification"
    assert kind_of(ImagesSpec(path=str(tmp_path / "two" / "dark"))) == "none"
    split = prepare(ImagesSpec(path=str(classes(tmp_path / "parts", ("train", "val")))), OPTIONAL)
    assert (split.label_kind, len(split.train), len(split.valid)) == ("none", 5, 5)
    story = write(tmp_path, "once upon a time " * 40, "story.txt")
    assert kind_of(TextSpec(path=str(story))) == "language_model"
    assert kind_of(CustomDataSpec(target=f"{__name__}.examples")) == "classification"
    bare = CustomDataSpec(target=f"{__name__}.examples", args={"labelled": False})
    assert kind_of(bare) == "none" and "not a pair" in refusal(bare)


@every_kind
def test_an_unscaled_label_keeps_its_units(tmp_path, kind):
    labels = 100 + X[:, 1]
    dataset = prepare(kind(tmp_path, {"y": labels}), LabelRequest(scaled=False))
    own, target = labels[rows_of(dataset.train, kind)], reloaded(dataset).info.target
    assert dataset.train.arrays[TARGET] == pytest.approx(own)
    assert (target.mean, target.scale, target.centre) == (0, 1, pytest.approx(own.mean()))


def test_ids_stay_integers_for_a_model_that_takes_them(tmp_path):
    ids = 2**40 + np.arange(3 * COUNT).reshape(-1, 3)
    spec = arrays(tmp_path, {"x": ids, "y": COLUMNS["y"]}, normalize=False)
    fitted = reloaded(dataset := prepare(spec, keep_integers=True))
    assert fitted.info.inputs[INPUTS].dtype == fitted.signature.inputs.dtype == "int64"
    assert np.array_equal(
        prepare(spec, fitted=fitted).train.arrays[INPUTS], ids[dataset.train.origins]
    )
    assert prepare(spec).train.fields[INPUTS].dtype == "float32"
    own = CustomDataSpec(target=f"{__name__}.examples", args={"ids": True})
    assert prepare(own, keep_integers=True).train.fields[INPUTS].dtype == "int64"
    np.save(tmp_path / "later.npy", [[1, 2, 3.5]])
    with pytest.raises(InputError, match=r"index \[0, 2\]: The model takes int64"):
        open_rows(spec, tmp_path / "later.npy", "input", fitted, [])


def test_a_target_may_be_an_array_of_numbers(tmp_path):
    y = X[:, :, None] * [1, 2] + 50
    y[7] = np.nan
    dataset = prepare(spec := arrays(tmp_path, {"y": y}))
    target, train = reloaded(dataset).info.target, dataset.train
    assert (target.kind, target.shape, target.width) == ("regression", (3, 2), 6)
    assert train.arrays[TARGET] * target.scale + target.mean == pytest.approx(y[train.origins])
    assert len(train) + len(dataset.valid) == COUNT - 1
    y[9, 1, 0] = np.nan
    assert "index [9, 1, 0]" in refusal(arrays(tmp_path, {"y": y}))
    arrays(tmp_path, {"y": X})
    with pytest.raises(InputError, match=r"shape \[3\], and the model's \[3, 2\]"):
        read_examples(spec, tmp_path / "a.npz", "input", dataset.preprocessing, [])


def test_a_target_may_have_a_class_for_each_place(tmp_path):
    y = np.random.default_rng(2).choice([-100, 0, 1, 2], (COUNT, 2, 5))
    dataset = prepare(arrays(tmp_path, {"y": y}))
    target, own = reloaded(dataset).info.target, y[dataset.train.origins]
    assert (target.kind, target.shape, target.width) == ("classification", (2, 5), 3)
    assert np.array_equal(dataset.train.arrays[TARGET], own.clip(min=-1))
    assert target.counts == [(own == number).sum() for number in range(3)]
    halves = arrays(tmp_path, {"y": y / 2 + 1})
    assert "no class number" in refusal(halves, LabelRequest("classification"))


@pytest.mark.parametrize("kind", [table, texts])
def test_records_in_memory_are_read_as_their_file_is(tmp_path, kind):
    fitted = prepare(spec := kind(tmp_path, {"y": COLUMNS["y"]})).preprocessing
    records = pa.table({"x": X[:, 0], "note": [f"item {at} of the list" for at in range(COUNT)]})
    from_file = open_rows(spec, tmp_path / "table.csv", "input", fitted, [])
    assert content(open_rows(spec, records, "input", fitted, [])) == content(from_file)
