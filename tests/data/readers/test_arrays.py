"""npy, npz and safetensors."""

import gzip
import os

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.data.tables import read_inputs
from trainer.data import cache, prepare, read_examples
from trainer.errors import InputError
from trainer.schema.data import ArraysSpec
from trainer.schema.task.base import LabelRequest
from trainer.signature import INPUTS, TARGET

X = np.random.default_rng(0).integers(0, 100, (40, 3)).astype(np.float32)
Y = np.arange(40) % 4


def prepared(path, task="auto", **options):
    return prepare(ArraysSpec(path=str(path), **options), LabelRequest(task), None)


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        prepared(path, **options)
    return str(caught.value)


def npy(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder / f"{next(iter(arrays))}.npy"


def npz(folder, *unnamed, **arrays):
    np.savez_compressed(folder / "a.npz", *unnamed, **arrays)
    return folder / "a.npz"


def tensors(folder, dtype):
    content = {"inputs": torch.tensor(X).to(dtype), "labels": torch.tensor(Y)}
    save_file(content, folder / "a.safetensors")
    return folder / "a.safetensors"


def gzipped(folder):
    plain = npy(folder, x=X, y=Y)
    (folder / "x.npy.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    return folder / "x.npy.gz"


FORMS = {
    "pair": lambda d: npy(d, X_train=X, y_train=Y, y_test=Y[::-1]),
    "glued names": lambda d: npy(d, trainX=X, trainY=Y),
    "free name": lambda d: npy(d, sensors=X, labels=Y),
    "folder": lambda d: npy(d, set_features=X, set_labels=Y).parent,
    "fortran": lambda d: npy(d, x=np.asfortranarray(X), y=Y),
    "big-endian": lambda d: npy(d, x=X.astype(">f8"), y=Y.astype(">i4")),
    "integers": lambda d: npy(d, x=X.astype(np.uint8), y=Y.astype(np.float32)),
    "column": lambda d: npy(d, x=X, y=Y[:, None]),
    "one-hot": lambda d: npy(d, x=X, y=np.eye(4)[Y]),
    "text": lambda d: npy(d, x=X, y=np.array(list("abcd"))[Y]),
    "bytes": lambda d: npy(d, x=X, y=np.array(list("abcd"), "S")[Y]),
    "gzipped": gzipped,
    "unnamed": lambda d: npz(d, np.asfortranarray(X), Y),
    "with objects beside": lambda d: npz(d, data=X, target=Y, about=np.array({"a": 1})),
    "safetensors": lambda d: tensors(d, torch.float32),
    "bfloat16": lambda d: tensors(d, torch.bfloat16),
}


@pytest.mark.parametrize("in_memory", [2**20, 0])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples(tmp_path, monkeypatch, form, in_memory):
    clean = prepared(npz(tmp_path, x=X, y=Y))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", in_memory)
    dataset = prepared(FORMS[form](tmp_path))
    assert dataset.preprocessing.digests == clean.preprocessing.digests
    assert np.array_equal(dataset.train.arrays[INPUTS], clean.train.arrays[INPUTS])
    assert isinstance(dataset.train.arrays[INPUTS], np.memmap) == (not in_memory)


def test_inputs_are_standardized_by_the_training_split(tmp_path):
    x = np.c_[X, np.full(40, 0.1), 1e9 + X[:, 0].astype(float) / 100]
    train = prepared(npz(tmp_path, x=x, y=Y)).train
    assert train.arrays[INPUTS].mean(0) == pytest.approx([0] * 5, abs=1e-5)
    assert train.arrays[INPUTS].std(0) == pytest.approx([1, 1, 1, 0, 1], abs=1e-5)
    raw = prepared(npz(tmp_path, x=X, y=Y), normalize=False).train
    assert np.array_equal(raw.arrays[INPUTS], X[raw.origins])

    series = npz(tmp_path, x=X[:, :, None] * [1, 1000], y=Y)
    assert prepared(series).train.arrays[INPUTS][..., 0].std() < 0.01
    assert prepared(series, normalize="last_axis").train.arrays[INPUTS][
        ..., 0
    ].std() == pytest.approx(1)


def test_nan_is_the_mean_or_no_label_and_infinity_is_refused(tmp_path):
    x, y = X.copy(), Y.astype(float)
    x[3, 1], y[7] = np.nan, np.nan
    dataset = prepared(npz(tmp_path, x=x, y=y), valid=0.0)
    assert dataset.train.arrays[INPUTS][3, 1] == 0
    assert 7 not in dataset.train.origins and len(dataset.train) == 39
    assert "without a label, the first at index 7" in dataset.notices[0]
    assert "0.85% of the training values are NaN" in dataset.notices[1]
    x[20, 2] = np.inf
    assert 'array "x", index [20, 2]: The value is infinite' in refusal(npz(tmp_path, x=x, y=y))


def test_the_labels_choose_the_task(tmp_path):
    assert prepared(npz(tmp_path, x=X, y=X[:, 0] / 7)).label_kind == "regression"
    several = prepared(npz(tmp_path, x=X, y=X > 50), valid=0.0)
    assert several.label_kind == "multilabel"
    assert np.array_equal(several.train.arrays[TARGET], X > 50)
    assert "no class or several" in refusal(tmp_path / "a.npz", task="classification")


def test_parts_and_names(tmp_path):
    path = npz(tmp_path, x_train=X[:30], y_train=Y[:30], x_test=X[30:], y_test=Y[30:], x_val=X)
    dataset = prepared(path)
    assert (len(dataset.train), len(dataset.valid), len(dataset.test)) == (24, 6, 10)
    assert "has no labels" in dataset.notices[0]

    path = npz(tmp_path, wave=X, kind=Y, age=X[:, 0] / 3)
    assert "unclear" in refusal(path)
    assert "Name one of: age, kind" in refusal(path, inputs="wave")
    assert 'Did you mean "kind"?' in refusal(path, inputs="wave", label="kinds")
    assert prepared(path, inputs="wave", label="age").label_kind == "regression"

    path = npy(tmp_path, emb_train=X, kind_train=Y, emb_val=X[:3], kind_val=Y[1:4])
    dataset = prepared(path, label="kind_train.npy", valid=str(tmp_path / "emb_val.npy"))
    assert dataset.valid.arrays[TARGET].tolist() == [1, 2, 3]
    assert "must lie beside" in refusal(path, label="elsewhere/kind_train.npy")


def test_new_inputs_never_borrow_the_training_labels(tmp_path):
    fitted = prepared(npy(tmp_path, x=X, y=Y)).preprocessing
    new = npy(tmp_path, new=X[::-1])
    inputs, carried = read_inputs(ArraysSpec(), new, "input", fitted, [])
    assert (inputs.shape, carried["index"][-1]) == (X.shape, "39")
    with pytest.raises(InputError, match="No array is named like the labels"):
        read_examples(ArraysSpec(), new, "input", fitted, [])
    npy(tmp_path, new_labels=Y[::-1])
    assert read_examples(ArraysSpec(), new, "input", fitted, []).arrays[TARGET][0] == 3
    with pytest.raises(InputError, match=r"shape \[2\], and the model's have \[3\]"):
        read_inputs(ArraysSpec(), npy(tmp_path, other=X[:, :2]), "input", fitted, [])


class Tripwire:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("save", [npy, npz])
def test_objects_are_never_unpickled(tmp_path, save):
    objects = np.array([Tripwire(tmp_path / "loaded")] * 40)
    assert "pickled" in refusal(save(tmp_path, x=objects, y=Y))
    assert "pickled" in refusal(save(tmp_path, x=X, y=objects))
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize(
    ("x", "y", "reason"),
    [
        (X, Y[:39], "has 40 examples"),
        (X, X.astype(str), "one text, one number, or an array of numbers"),
        (X[:0], Y[:0], "no examples"),
        (X + 1j, Y, "complex64"),
        (X.astype(str), Y, "must be numbers"),
    ],
)
def test_unfit_arrays_are_refused(tmp_path, x, y, reason):
    assert reason in refusal(npy(tmp_path, x=x, y=y))


def test_a_shape_past_the_limits_is_refused_by_the_header(tmp_path):
    with npy(tmp_path, x=X, y=Y).open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**8 + 1, 1)}
        np.lib.format.write_array_header_1_0(file, header)
        file.truncate(file.tell() + 4 * (10**8 + 1))
    assert "the limits are 100,000,000 examples" in refusal(tmp_path / "x.npy")


@pytest.mark.parametrize("form", ["pair", "gzipped", "unnamed", "safetensors"])
def test_damage_is_refused_or_read_but_never_crashes(tmp_path, form):
    path, random = FORMS[form](tmp_path), np.random.default_rng(0)
    whole = path.read_bytes()
    for length in random.integers(0, len(whole), 10):
        path.write_bytes(whole[:length])
        assert path.name in refusal(path)
    refused = 0
    for at in random.integers(0, 130, 40):
        path.write_bytes(whole[:at] + random.bytes(1) + whole[at + 1 :])
        try:
            prepared(path)
        except InputError:
            refused += 1
    assert refused > 10
