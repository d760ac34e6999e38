"""A warm start keeps what each input and output means, whatever the new data holds."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

from tests.launcher import train
from tests.support import summary

_FROZEN = ("optimizer=sgd", "optimizer.lr=1e-20", "steps=1", "sink.compile=false")
"""A run whose result is the weights that it started from."""

HABITATS = {"ant": "soil", "cat": "house", "dog": "yard", "fox": "wood"}


def write_animals(path, animals, count=90, extra=None):
    random = np.random.default_rng(len(animals))
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["mass", "habitat", "note", "animal", "speed", *([extra] if extra else [])])
        for at in range(count):
            animal = animals[at % len(animals)]
            rank = list(HABITATS).index(animal)
            mass = round(rank + random.normal(0, 0.1), 3)
            note = " ".join([HABITATS[animal], *random.choice(list("abcdefgh"), 4)])
            row = [mass, HABITATS[animal], note, animal, round(3 * mass + 7, 3)]
            writer.writerow([*row, *([random.random()] if extra else [])])


def predicted(run, source, folder):
    done = train("mode=predict", f"run_dir={run}", f"input={source}", cwd=folder)
    return list(csv.DictReader(done.stdout.splitlines()))


def log_odds(rows, one="cat", other="dog"):
    return np.log([float(r[f"probability_{one}"]) / float(r[f"probability_{other}"]) for r in rows])


@pytest.fixture
def zoo(tmp_path):
    write_animals(tmp_path / "old.csv", ["cat", "dog", "fox"], count=150)
    write_animals(tmp_path / "new.csv", ["ant", "cat", "dog"])
    write_animals(tmp_path / "both.csv", ["cat", "dog"], count=8)
    return tmp_path


CLASSIFIERS = {
    "mlp": ("model=mlp", "model.hidden=[8]"),
    "split": ("model=mlp", "model.hidden=[8]"),
    "tabular": ("model.members=1", "data.valid=0.2"),
    "words": ("data=text", "data.text=note"),
}


@pytest.mark.parametrize("model", CLASSIFIERS)
def test_shared_classes_keep_their_odds(zoo, model):
    common = ("data.label=animal", *CLASSIFIERS[model])
    train("data.path=old.csv", *common, "steps=20", "run_dir=old", cwd=zoo)
    layout = ["parallel.shard=2"] * (model == "split")
    words = ("data.path=new.csv", *common, *_FROZEN, *layout, "model.init_from=old", "run_dir=new")
    assert "matched by name" in train(*words, cwd=zoo).stdout
    old, new = (predicted(run, "both.csv", zoo) for run in ("old", "new"))
    assert "probability_ant" in new[0] and "probability_fox" not in new[0]
    assert np.abs(log_odds(old)).min() > 0.01
    np.testing.assert_allclose(log_odds(new), log_odds(old), atol=1e-3)
    train("run_dir=new", "steps=2", cwd=zoo)


@pytest.mark.parametrize(
    "source", ["old", "old/model.safetensors", "old/checkpoints/step-20", "export.safetensors"]
)
def test_a_regression_keeps_its_units_from_any_form_of_the_run(zoo, source):
    common = ("data.label=speed", "data.ignore=[note,animal]", "model=mlp")
    train("data.path=old.csv", *common, "steps=20", "run_dir=old", cwd=zoo)
    train("mode=export", "run_dir=old", "output=export.safetensors", cwd=zoo)
    start = f"model.init_from={source}"
    train("data.path=new.csv", *common, *_FROZEN, start, "run_dir=new", cwd=zoo)
    old, new = (predicted(run, "both.csv", zoo) for run in ("old", "new"))
    values = [[float(row["prediction"]) for row in rows] for rows in (old, new)]
    np.testing.assert_allclose(*values, rtol=1e-5)


@pytest.mark.parametrize("encrypted", [False, True])
def test_a_result_keeps_its_meaning_outside_its_run(zoo, encrypted):
    (zoo / "key").write_bytes(bytes(range(32)))
    key = ["checkpoint.key_file=key"] * encrypted
    common, name = (
        ("data.label=animal", "model=mlp", *key),
        "model.safetensors" + ".enc" * encrypted,
    )
    train("data.path=old.csv", *common, "steps=20", "run_dir=old", cwd=zoo)
    (zoo / name).write_bytes((zoo / "old" / name).read_bytes())
    start = f"model.init_from={name}"
    train("data.path=new.csv", *common, *_FROZEN, start, "run_dir=new", cwd=zoo)
    old, new = (predicted(run, "both.csv", zoo) for run in ("old", "new"))
    assert np.abs(log_odds(old)).min() > 0.01
    np.testing.assert_allclose(log_odds(new), log_odds(old), atol=1e-3)
    train("mode=export", f"input={name}", *key, "output=plain.safetensors", cwd=zoo)
    assert (b"house" in (zoo / "plain.safetensors").read_bytes()) != encrypted


def test_other_columns_are_refused_unless_lenient(zoo):
    common = ("data.label=animal", "model=mlp")
    train("data.path=old.csv", *common, "steps=5", "run_dir=old", cwd=zoo)
    write_animals(zoo / "wider.csv", ["cat", "dog", "fox"], extra="age")
    again = ("data.path=wider.csv", *common, "model.init_from=old", "mode=check")
    assert "no weights for these columns: age" in train(*again, cwd=zoo, status=2).stderr
    assert "matched by name" in train(*again, "model.init_from.strict=false", cwd=zoo).stdout


def test_a_fixed_size_hides_the_classes_and_is_refused(zoo):
    (zoo / "parts.py").write_text(
        "from torch import nn\n\ndef net(in_features):\n    return nn.Linear(in_features, 3)\n"
    )
    common = ("data.label=animal", "data.ignore=[note,habitat]", "model._target_=parts.net")
    train("data.path=old.csv", *common, "steps=5", "run_dir=old", cwd=zoo)
    again = ("data.path=new.csv", *common, "model.init_from=old", "mode=check")
    assert "model.init_from.exclude" in train(*again, cwd=zoo, status=2).stderr
    train(*again, "model.init_from.align=false", cwd=zoo)


def test_a_language_model_keeps_its_characters(tmp_path):
    (tmp_path / "old.txt").write_text("the mist rose.\n" * 60)
    (tmp_path / "new.txt").write_text("a cab; the mist rose.\n" * 60)
    common = ("data.context=16", "model.layers=1", "model.width=32")
    warm = ("steps=150", "schedule.warmup=5")
    train("data.path=old.txt", *common, *warm, "run_dir=old", cwd=tmp_path)
    train(
        "data.path=new.txt", *common, *_FROZEN, "model.init_from=old", "run_dir=new", cwd=tmp_path
    )
    ask = ("mode=predict", "prompt=the m", "generate.temperature=0", "generate.tokens=9")
    assert train(*ask, "run_dir=new", cwd=tmp_path).stdout == "the mist rose.\n"
    alphabet = json.loads((tmp_path / "new/preprocessing.json").read_text())["features"]
    assert set(alphabet["tokenizer"]["alphabet"]) == set("a cab; the mist rose.\n")


@pytest.mark.parametrize("kind", ["pictures", "arrays"])
def test_pixels_and_arrays_keep_their_scale(tmp_path, kind):
    random = np.random.default_rng(0)
    shades = {"ant": 20, "cat": 80, "dog": 140, "fox": 200}
    sets = {"old": ["cat", "dog", "fox"], "new": ["ant", "cat", "dog"], "both": ["cat", "dog"]}
    for name, animals in sets.items():
        labels = np.repeat(animals, 10)
        pixels = np.stack([random.integers(0, 40, (8, 8)) + shades[label] for label in labels])
        np.savez(tmp_path / f"{name}.npz", x=pixels.astype(np.uint8), y=labels)
        for at, label in enumerate(labels):
            (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels[at].astype(np.uint8)).save(tmp_path / name / label / f"{at}.png")
    suffix = ".npz" * (kind == "arrays")
    train(f"data.path=old{suffix}", "model=mlp", "steps=20", "run_dir=a", cwd=tmp_path)
    start = "model.init_from=a"
    train(f"data.path=new{suffix}", "model=mlp", *_FROZEN, start, "run_dir=b", cwd=tmp_path)
    assert summary(tmp_path / "b")["metrics"]["valid/accuracy"] > 0.6
    old, new = (predicted(run, f"both{suffix}", tmp_path) for run in "ab")
    np.testing.assert_allclose(log_odds(new), log_odds(old), atol=1e-3)
