"""Whole runs on pictures and arrays."""

import csv
import json

import numpy as np
import pytest

from tests import support
from tests.data.pictures import classes
from tests.launcher import fit
from tests.support import weights

COMMON = ("device=cpu", "threads=1", "sink.compile=false", "batch_size=4", "optimizer.lr=1e-2")
AUGMENTED = ("data.crop=2", "data.flip=true")
LAYERS = "[{type:conv,channels:4},group_norm,relu,dropout,flatten,linear]"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    classes(folder / "pictures", each=9)
    x = np.random.default_rng(0).normal(size=(18, 2, 6))
    np.savez(folder / "waves.npz", x=x, y=x.sum(axis=(1, 2)))
    return folder


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("pictures", (*AUGMENTED, "model.channels=[8,8]")),
        ("pictures", (*AUGMENTED, "model=resnet", "model.width=8", "model.dropout=0.1")),
        ("waves.npz", ("model=sequential", f"model.layers={LAYERS}")),
    ],
    ids=["cnn", "resnet", "sequential"],
)
def test_stopping_and_streaming_change_no_bit(tmp_path, data, path, keys):
    arguments = (f"data.path={data / path}", *COMMON, *keys)
    fit(tmp_path / "whole", *arguments, "steps=11")
    fit(tmp_path / "parts", *arguments, "steps=6", "sink.resident=false")
    halfway = weights(tmp_path / "parts")
    fit(tmp_path / "parts", "steps=11")
    assert weights(tmp_path / "parts") == weights(tmp_path / "whole") != halfway


def test_a_folder_trains_and_the_run_alone_predicts(tmp_path, data):
    run, new = tmp_path / "run", classes(tmp_path / "new", size=(20, 11), each=2, seed=1)
    (tmp_path / "link").symlink_to(data / "pictures")
    fit(run, f"data.path={tmp_path / 'link'}", *COMMON[:-1], *AUGMENTED, "epochs=6")
    assert support.summary(run)["metrics"]["valid/accuracy"] == 1
    (tmp_path / "link").unlink()

    fit(run, "mode=predict", f"input={new}", "output=out.csv")
    rows = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    expected = {f"{name}/{number}.png": name for name in ("dark", "light") for number in (0, 1)}
    assert {row["path"]: row["prediction"] for row in rows} == expected
    fit(run, "mode=eval", f"input={new}", "output=out.json")
    assert json.loads((tmp_path / "out.json").read_text())["input/accuracy"] == 1


def test_an_exported_model_takes_raw_pixels(tmp_path, data):
    pytest.importorskip("onnxruntime")
    run, pictures = tmp_path / "run", f"input={data / 'pictures'}"
    fit(run, f"data.path={data / 'pictures'}", *COMMON, *AUGMENTED, "data.size=[7,5]", "steps=2")
    fit(run, "mode=export", "output=model.onnx")
    fit(run, "mode=predict", pictures, "output=own.csv")
    fit(run, "mode=predict", pictures, "output=onnx.csv", "weights=model.onnx")
    own, onnx = (
        np.loadtxt(tmp_path / name, delimiter=",", skiprows=1, usecols=2)
        for name in ("own.csv", "onnx.csv")
    )
    assert np.ptp(own) > 0 and onnx == pytest.approx(own, abs=1e-4)
