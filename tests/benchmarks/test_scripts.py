"""The benchmarks that call the package, and not just its command, keep up with it."""

import importlib

import pytest

from benchmarks import checkpoint_stall, large_corpus, large_table
from benchmarks.tables import catalog
from benchmarks.tables.generated import GENERATED
from tests.support import ROOT
from trainer.data import prepare
from trainer.schema.data import TableSpec

FOLDER = ROOT / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_each_script_imports(name, monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)  # as for `python benchmarks/NAME.py`
    assert importlib.import_module(name).__file__ == str(FOLDER / f"{name}.py")


def test_a_large_corpus_is_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr(large_corpus, "_WORDS", 100)
    monkeypatch.setattr(large_corpus, "_SENTENCES", 100)
    large_corpus.write_corpus(tmp_path, 10_000, shards=2)
    seconds = large_corpus.seconds_to_prepare(tmp_path / "*.zst", "characters", tmp_path / "cache")
    assert min(seconds) > 0


def test_a_large_table_is_prepared(tmp_path):
    large_table.write_table(path := tmp_path / "table.csv", rows=200)
    assert large_table.seconds_to_prepare(path) > 0


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_table_is_split_into_files_that_are_read(tmp_path, name):
    table = catalog.catalog(tmp_path)[name]
    frame = catalog.read(table, tmp_path, seed=0)[:150]
    train, test = catalog.write_split(frame, seed=0, most_rows=100, into=tmp_path)
    data = prepare(TableSpec(path=str(train), test=str(test), valid=0, label=table.label))
    assert (len(data.train), len(data.test)) == (100, 30)
    assert (data.label_kind == "regression") == table.regression


def test_the_timed_save_writes_a_checkpoint(tmp_path):
    _, tensors = checkpoint_stall.make_state(megabytes=4)
    start, wait = checkpoint_stall.make_method("train, thread", tensors, tmp_path)
    start(1)
    wait()
    assert (tmp_path / "checkpoints" / "step-1" / "manifest.json").exists()
