"""One small run, in each of the ways to use it."""

import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import f1_score

import trainer
from tests.data.masks import write_pairs
from tests.launcher import train
from tests.serving.conftest import serving  # noqa: F401
from tests.support import shared, summary
from trainer.inference.prediction_masks import mask_array

GREYS = np.array([0, 128, 255], np.uint8)
SIZES = (20, 24), (45, 31), (20, 24), (16, 16)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("cells")
    write_pairs(home / "cells" / "train", 12, SIZES, encode=GREYS.__getitem__)
    write_pairs(home / "cells" / "val", 4, SIZES, first=50, encode=GREYS.__getitem__)
    words = "steps=50", "threads=1", "optimizer.lr=0.02", "model.channels=[8,8]"
    done = train("data.path=cells", *words, "sink.compile=false", "run_dir=run", cwd=home)
    assert re.search(
        r"task +segmentation \(the pictures have masks.*\nmodel +unet", done.stdout, re.S
    )
    assert "own size" in done.stdout and 'all classes but "0"' in done.stdout
    return home / "run"


@pytest.fixture
def val(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    return run.parent / "cells" / "val"


def pixels(folder):
    return [np.array(Image.open(path)) for path in sorted(folder.glob("*.png"))]


def test_the_written_masks_have_the_score_that_the_run_reports(run, val, command, tmp_path):
    for name, source in {"given": f"input={val}", "held": "held_out=true"}.items():
        assert "Wrote 4 masks" in command(
            "mode=predict", "run_dir=run", source, f"output={tmp_path / name}"
        )
        pairs = list(zip(pixels(val / "masks"), pixels(tmp_path / name), strict=True))
        assert [predicted.shape for _, predicted in pairs] == list(SIZES)
        dice = [
            f1_score(t.ravel(), p.ravel(), labels=[128, 255], average="macro") for t, p in pairs
        ]
        assert summary(run)["metrics"]["valid/dice"] == pytest.approx(np.mean(dice))
    assert np.mean(dice) > 0.85


def test_no_mask_of_the_users_is_overwritten(val, command):
    asked = "mode=predict", "run_dir=run", f"input={val}"
    assert "Name a new folder" in command(*asked, f"output={val / 'masks'}", status=2)
    assert "a folder" in command(*asked, "output=mask.png", status=2)


def test_python_and_the_server_give_the_commands_masks(run, val, command, tmp_path, serving):  # noqa: F811
    command("mode=predict", "run_dir=run", f"input={val}", f"output={tmp_path}/a.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    expected = [mask_array(row["prediction"]).tolist() for row in rows]
    assert rows[1]["share_255"] == np.mean(np.array(expected[1]) == 255)
    model, paths = trainer.load(run), sorted((val / "images").iterdir())
    for given in (val, paths, pixels(val / "images")):
        assert [row["prediction"].tolist() for row in model.predict(given)] == expected
    for library in ("pandas", "polars", "pyarrow"):
        module = pytest.importorskip(library)
        frame = getattr(module, "DataFrame", None) or module.table
        column = model.predict(frame({"path": list(map(str, paths))}))["prediction"]
        masks = column.to_pylist() if library == "pyarrow" else column.to_list()
        assert [np.asarray(mask).tolist() for mask in masks] == expected
    with serving(run) as server:
        served = server.predict(
            [{"path": base64.b64encode(p.read_bytes()).decode()} for p in paths]
        )
        assert [row["prediction"] for row in served] == [row["prediction"] for row in rows]
        assert "share_128" in json.dumps(server.ask("/openapi.json")[1])


def test_the_report_has_overlays(run):
    page = (run / "report.html").read_text()
    found = re.findall(r'src="data:image/jpeg;base64,([^"]+)"', page)
    sizes = {Image.open(io.BytesIO(base64.b64decode(each))).size for each in found}
    assert len(found) == 4 * 4 and sizes == {(240, 200), (165, 240), (240, 240)}
    assert "val/images/01.png: Dice" in page and "own size" in page


@pytest.mark.slow
def test_blood_cells(tmp_path):
    words = f"data.path={shared('data/wbc-segmentation')}", "epochs=6"
    train("+experiment=segmentation", *words, "run_dir=run", cwd=tmp_path)
    assert summary(tmp_path / "run")["metrics"]["test/dice"] > 0.93
