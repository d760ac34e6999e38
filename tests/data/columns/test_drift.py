"""Later tables that are unlike the training rows are refused, and no others."""

import json

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from tests.data.tables import (
    later_inputs,
    later_refusal,
    load,
    read_inputs,
    refusal,
    two_kinds,
    write,
)
from tests.launcher import train
from trainer.errors import InputError
from trainer.schema.data import TableSpec

DRAW = np.random.default_rng(0)
TABLE = {
    "mass": DRAW.normal(70, 12, 200).round(1).tolist(),
    "sex": DRAW.choice(["female", "male"], 200).tolist(),
    "pixels": list(map(json.dumps, DRAW.integers(256, size=(200, 4)).tolist())),
    "kind": two_kinds(200),
}
GRAMS = TABLE | {"mass": [1000 * mass for mass in TABLE["mass"]]}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mass", lambda mass: mass * 1000),
        ("mass", lambda mass: mass / 100),
        ("mass", lambda mass: mass + 273),
        ("mass", lambda mass: ""),
        ("sex", {"female": "F", "male": "M"}.get),
        ("pixels", lambda cell: json.dumps([value / 255 for value in json.loads(cell)])),
    ],
)
def test_another_unit_or_coding_is_refused_unless_allowed(tmp_path, name, change):
    dataset = load(tmp_path, TABLE)
    later = TABLE | {name: list(map(change, TABLE[name]))}
    reason = later_refusal(tmp_path, dataset, later)
    assert f'column "{name}"' in reason and "data.allow_drift=true" in reason
    notices = []
    assert len(later_inputs(tmp_path, dataset, later, notices, allow_drift=True)) == 200
    assert any(f'column "{name}"' in notice for notice in notices)


@pytest.mark.parametrize("key", ["valid", "test"])
def test_held_out_files_and_their_labels_are_checked(tmp_path, key):
    held_out = {key: str(write(tmp_path, GRAMS, "held.csv"))}
    for label in ("kind", "mass"):
        assert list(refusal(tmp_path, TABLE, label=label, **held_out)) == [
            'held.csv, column "mass"'
        ]
        dataset = load(tmp_path, TABLE, label=label, allow_drift=True, **held_out)
        assert len(getattr(dataset, key)) == 200


@pytest.mark.parametrize("seed", range(10))
def test_more_rows_of_the_same_source_pass(tmp_path, seed):
    draw = np.random.default_rng(seed)
    columns = {
        "normal": draw.normal(size=700),
        "skewed": draw.lognormal(0, 3, 700),
        "sparse": draw.exponential(size=700) * (draw.random(700) < 0.1),
        "counts": draw.poisson(2, 700),
        "year": 1990 + np.arange(700) // 20,
        "meter": draw.random(700).cumsum(),
        "month": np.char.add("m", (np.arange(700) // 50).astype(str)),
    }
    training = {name: values[:400] for name, values in columns.items()}
    dataset = load(tmp_path, training | {"kind": two_kinds(400)})
    for rows in (slice(0, 20), slice(400, 401), slice(400, 412), slice(400, 700)):
        later = {name: values[rows] for name, values in columns.items()}
        assert len(later_inputs(tmp_path, dataset, later)) == rows.stop - rows.start


def test_durations_do_not_pass_for_plain_numbers(tmp_path):
    fitted = load(tmp_path, TABLE, ignore=["sex", "pixels"]).preprocessing
    path = tmp_path / "later.parquet"
    parquet.write_table(pa.table({"mass": pa.array([60, 70], pa.duration("s"))}), path)
    with pytest.raises(InputError, match="in training they were plain numbers"):
        read_inputs(TableSpec(), path, "input", fitted, [])


def test_eval_predict_and_a_warm_start_refuse_drift(tmp_path):
    write(tmp_path, TABLE)
    write(tmp_path, GRAMS, "grams.csv")
    train("data.path=table.csv", "data.label=kind", "steps=2", "run_dir=run", cwd=tmp_path)
    for mode in ("eval", "predict"):
        command = f"mode={mode}", "run_dir=run", "input=grams.csv"
        assert "another unit" in train(*command, cwd=tmp_path, status=2).stderr
        assert "another unit" in train(*command, "data.allow_drift=true", cwd=tmp_path).stderr
    warm = "data.path=grams.csv", "data.label=kind", "model.init_from=run", "mode=check"
    assert "another unit" in train(*warm, cwd=tmp_path, status=2).stderr
