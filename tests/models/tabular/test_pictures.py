"""Pictures and vectors beside a table's other columns."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.launcher import train
from tests.support import summary, weights
from tests.tasks.making import numbers, read_csv
from trainer.data import cache
from trainer.data.prepare import prepare
from trainer.errors import InputError
from trainer.schema.data import TableSpec


def write_listings(folder, rows=240):
    """A price that adds up a picture's stripes, a vector's direction and a number."""
    chance, lines = np.random.default_rng(0), ["photo,taste,size,price"]
    (folder / "photos").mkdir()
    for at in range(rows):
        upright, size, taste = chance.integers(2), chance.normal(), chance.normal(size=3).round(2)
        stripes = np.tile(np.roll([0, 0, 200, 200] * 3, chance.integers(4)), (12, 1))
        pixels = (stripes if upright else stripes.T) + chance.integers(50, size=(12, 12))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"photos/{at}.png")
        name, price = f"photos/{at}.png" * (at != 5), 3 * upright + size + taste[1]
        lines.append(f'{name},"{json.dumps(taste.tolist())}",{size:.2f},{price:.2f}')
    (folder / "listings.csv").write_text("\n".join(lines) + "\n")
    return folder / "listings.csv"


def prepared(path, **options):
    columns = {"columns": {"photo": "image"}} | options
    return prepare(TableSpec(path=str(path), label="price", valid=0.0, **columns))


def test_the_inputs_are_the_pictures_pixels_whatever_the_tables_size(tmp_path, monkeypatch):
    dataset = prepared(path := write_listings(tmp_path, rows=30))
    encoder, span = next(dataset.preprocessing.features.spans())
    inputs, (mean,), (deviation,) = (
        dataset.train.arrays["inputs"][:, span],
        encoder.pictures.mean,
        encoder.pictures.deviation,
    )
    pixels = np.asarray(Image.open(tmp_path / "photos/7.png")).ravel()
    np.testing.assert_allclose((inputs[7, :-1] * deviation + mean) * 255, pixels, atol=1e-3)
    assert np.flatnonzero(inputs[:, -1]).tolist() == [5] and not inputs[5, :-1].any()

    monkeypatch.setenv("TRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "IN_MEMORY_BYTES", 100)
    np.testing.assert_array_equal(prepared(path).train.arrays["inputs"][:, span], inputs)
    assert prepared(path, image_size=6).preprocessing.signature.inputs.blocks[0].shape == (1, 6, 6)


def test_a_lost_picture_is_refused_with_its_line_and_paths_alone_are_pointed_out(tmp_path):
    path = write_listings(tmp_path, rows=30)
    assert "data.columns.photo=image" in "".join(prepared(path, columns={}).notices)
    (tmp_path / "photos/9.png").unlink()
    with pytest.raises(InputError, match=r"9\.png: There is no such file.*listings\.csv, line 11"):
        prepared(path)


def test_the_default_model_learns_from_all_three_and_resumes(tmp_path, monkeypatch):
    write_listings(tmp_path)
    monkeypatch.chdir(tmp_path)
    words = "data.path=listings.csv", "data.label=price", "data.columns.photo=image", "threads=1"
    kill = "fault_tolerance.inject=[{kind:kill,step:30}]"
    train(*words, "epochs=25", "run_dir=whole", cwd=tmp_path)
    train(*words, "epochs=25", "run_dir=killed", kill, cwd=tmp_path)
    assert weights(Path("whole")) == weights(Path("killed"))
    # Without the pictures, at most 47% of the variance can be explained.
    assert summary(Path("whole"))["metrics"]["valid/r2"] > 0.8

    train("mode=predict", "run_dir=whole", "input=listings.csv", "output=out.csv", cwd=tmp_path)
    found, true = read_csv("out.csv")["prediction"], read_csv("listings.csv")["price"]
    assert np.corrcoef(numbers(found), numbers(true))[0, 1] > 0.9
