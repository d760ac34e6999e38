"""Every file that a run, its exports and its mirror leave is searched for what must stay secret."""

import csv
import random
import re
import shutil
import zipfile

import pytest
from PIL import Image

from tests.launcher import train
from tests.support import events, summary
from trainer.data import cache

PASSWORD, VARIABLE, KEY = "swordfish-typed", "marlin-from-env", "5a17" * 16
SECRETS = re.compile(f"{PASSWORD}|{VARIABLE}|{KEY}".encode())
TEXT = re.compile(rb"(?i)zqxjkv")
"""Each category, class, word and picture's name in the training data begins so."""
QUICK = ("steps=4", "sink.compile=false", "threads=1", "device=cpu", "checkpoint.every=2")


def contents(path):
    yield path.name.encode()
    if path.is_file():
        yield path.read_bytes()
    if path.suffix == ".pt2":
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())


def holding(pattern, folder):
    paths = [path for path in folder.rglob("*") if any(map(pattern.search, contents(path)))]
    return sorted(str(path.relative_to(folder)) for path in paths)


def word(chance, kind, count):
    return f"zqxjkv{kind}{'abcdefghijklmnopqrstuvwxyz'[chance.randrange(count)]}"


def table(folder):
    chance = random.Random(0)
    with (folder / "table.csv").open("w") as file:
        rows = csv.writer(file)
        rows.writerow(["size", "town", "notes", "outcome", "tags"])
        for _ in range(120):
            notes = " ".join(word(chance, "word", 20) for _ in range(8))
            tags = f"{word(chance, 'tag', 3)};{word(chance, 'mark', 3)}"
            town, outcome = word(chance, "town", 4), word(chance, "class", 2)
            rows.writerow([chance.random(), town, notes, outcome, tags])
    return f"data.path={folder}/table.csv", "data.label=outcome", "data.ignore=[tags]"


def multilabel(folder):
    return table(folder)[0], "data.label=tags", "task=multilabel"


def labelled_text(folder):
    return *table(folder)[:2], "data=text", "data.text=notes"


def running_text(folder):
    chance = random.Random(0)
    (folder / "book.txt").write_text(" ".join(word(chance, "word", 20) for _ in range(900)))
    return f"data.path={folder}/book.txt", "data.context=32", "batch_size=4"


def pictures(folder):
    chance = random.Random(0)
    for number in range(40):
        (place := folder / "pictures" / word(chance, "class", 3)).mkdir(parents=True, exist_ok=True)
        Image.frombytes("L", (8, 8), chance.randbytes(64)).save(place / f"zqxjkv{number}.png")
    return (f"data.path={folder}/pictures",)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Where commands write. The data and the key lie above it."""
    (home := tmp_path / "home").mkdir()
    (tmp_path / "key").write_text(KEY)
    monkeypatch.setenv("PRIVATE", VARIABLE)
    monkeypatch.setenv("TRAIN_CACHE", str(home / "cache"))
    return home


def cache_all_data():
    cache.IN_MEMORY_BYTES = 0


def logged(home, *words, status=0):
    """Run the command, with its output in a file among the others."""
    done = train(*words, cwd=home, status=status, prepare=cache_all_data)
    with (home / "log").open("a") as log:
        log.write(done.stdout + done.stderr)
    return done.stdout + done.stderr


def test_no_file_holds_a_password_a_variable_or_with_a_key_the_data(tmp_path, home):
    pytest.importorskip("tensorboard"), pytest.importorskip("mlflow")
    (recipe := tmp_path / "private.yaml").write_text(f"""
checkpoint:
  key_file: {tmp_path}/key
  mirror: {home}/mirror
  metadata: {{owner: "${{oc.env:PRIVATE}}", api_key: {PASSWORD}}}
callbacks:
  summary: {{fields: {{ticket: "${{oc.env:PRIVATE}}"}}}}
  prometheus: {{labels: {{team: "${{oc.env:PRIVATE}}"}}}}
  history: {{}}
  mlflow:
    tracking_uri: {home}/mlflow
    artifacts: true
    tags: {{team: "${{oc.env:PRIVATE}}", source: "https://host.invalid/a?token={PASSWORD}"}}
""")
    typed = f"checkpoint.metadata.origin=postgresql://me:{PASSWORD}@db.invalid/sales"
    logged(home, f"+experiment={recipe}", *table(tmp_path), *QUICK, typed, "run_dir=run")
    assert events(home / "run", "callback_failed") == []
    changed = f"{typed}-2", "callbacks.mlflow=null"
    logged(home, "run_dir=run", "steps=6", *changed)
    for ending in ("safetensors", "ckpt", "pt2"):
        logged(home, "mode=export", "run_dir=run", f"output=model.{ending}")

    written = {path.name for path in home.rglob("*")}
    assert {"report.html", "metrics.prom", "tensorboard", "artifacts", "mirror.json"} <= written
    assert holding(SECRETS, home) == []
    assert holding(TEXT, home) == []

    # Nothing was lost by it.
    shutil.rmtree(home / "run")
    logged(home, "run_dir=run", f"checkpoint.mirror={home}/mirror", "steps=8")
    assert summary(home / "run")["steps"] == 8
    predict = "mode=predict", "run_dir=run", f"input={tmp_path}/table.csv"
    assert "zqxjkvclass" in train(*predict, cwd=home).stdout
    assert holding(TEXT, home) == []
    logged(home, "mode=export", "run_dir=run", "output=clear.json")
    assert holding(TEXT, home) == ["clear.json"]


@pytest.mark.parametrize("data", [multilabel, labelled_text, running_text, pictures])
def test_a_key_covers_each_kind_of_data(tmp_path, home, data):
    pytest.importorskip("tensorboard")
    words = *data(tmp_path), *QUICK, "callbacks.summary={}", f"checkpoint.key_file={tmp_path}/key"
    logged(home, *words, "run_dir=run", "checkpoint.mirror=mirror")
    assert holding(TEXT, home) == []
    assert list(home.glob("cache/data/*")) == []


def test_a_key_covers_true_numbers_and_an_onnx_file_opens_with_it(tmp_path, home):
    pytest.importorskip("onnxruntime")
    data, key = table(tmp_path)[0], f"checkpoint.key_file={tmp_path}/key"
    logged(home, data, "data.label=size", "data.ignore=[tags]", *QUICK, key, "run_dir=run")
    assert "points" not in (home / "run/diagnostics.json").read_text()
    assert "Errors on the" in (home / "run/report.html").read_text()
    logged(home, "mode=export", "run_dir=run", "output=model.onnx")
    assert holding(TEXT, home) == []
    predict = "mode=predict", "weights=model.onnx", f"input={tmp_path}/table.csv"
    assert "checkpoint.key_file" in logged(home, *predict, status=2)
    assert len(train(*predict, key, cwd=home).stdout.splitlines()) == 121


def test_a_path_from_the_environment_is_stored_as_its_reference(tmp_path, home, monkeypatch):
    pytest.importorskip("tensorboard")
    (folder := tmp_path / VARIABLE).mkdir()
    monkeypatch.setenv("PRIVATE", str(folder))
    words = "data.path=${oc.env:PRIVATE}/table.csv", *table(folder)[1:], *QUICK
    first = "run_dir=run", "checkpoint.mirror=${oc.env:PRIVATE}/mirror", "callbacks.summary={}"
    logged(home, *words, *first)
    shutil.move(home / "run", folder / "earlier")
    logged(home, *words, *first, "steps=6")
    logged(home, *words, "run_dir=next", "model.init_from=${oc.env:PRIVATE}/earlier")
    assert holding(SECRETS, home) == holding(SECRETS, folder) == []


def test_a_key_that_is_added_later_covers_the_preprocessing_and_a_warm_start(tmp_path, home):
    words, key = (*table(tmp_path), *QUICK), f"checkpoint.key_file={tmp_path}/key"
    train(*words, "run_dir=run", "checkpoint.mirror=mirror", cwd=home)
    assert {"run/preprocessing.json", "mirror/preprocessing.json"} <= {*holding(TEXT, home)}
    logged(home, "run_dir=run", "steps=6", key)
    data = tmp_path / "table.csv"
    data.write_text(data.read_text().replace("classb", "classc").replace("towna", "towne"))
    logged(home, *words, key, "run_dir=next", "model.init_from=run")
    assert holding(TEXT, home) == []


def test_a_class_gets_its_secrets_on_each_launch_and_they_are_not_stored(tmp_path, home):
    (tmp_path / "loader.py").write_text(f"""
def examples(password, login):
    assert (password, login) == ("{PASSWORD}", "{VARIABLE}")
    return [([n / 9, 1.0], n % 2) for n in range(40)]
""")
    typed = f"data.args.password={PASSWORD}"
    words = "data._target_=loader.examples", "data.args.login=${oc.env:PRIVATE}", typed, *QUICK
    train(*words, "run_dir=home/run", "checkpoint.mirror=home/mirror", cwd=tmp_path)
    resume = "run_dir=home/run", "trust_code=true", "steps=6"
    assert "data.args.password" in train(*resume, cwd=tmp_path, status=2).stderr
    train(*resume, typed, cwd=tmp_path)
    assert [row["key"] for row in events(home / "run", "config_changed")] == ["steps"]
    assert holding(SECRETS, home) == []


def test_a_sweep_stores_no_password(tmp_path, home):
    words = "-m", *table(tmp_path), *QUICK, "run_dir=sweep", "checkpoint.mirror=mirror"
    url = f"checkpoint.metadata.origin=sftp://me:{PASSWORD}@host.invalid"
    logged(home, *words, "seed=0,", url, "checkpoint.metadata.owner=${oc.env:PRIVATE}")
    assert (home / "mirror" / "seed=0" / "model.safetensors").exists()
    # A swept value names a directory.
    assert "oc.env" in logged(home, *words, f"{url}/a,", status=2)
    # The launcher stores each point's command.
    assert "oc.env" in logged(
        home, *words, "seed=1,", url, "hydra/launcher=submitit_local", status=2
    )
    assert holding(SECRETS, home) == []
