"""The benchmarks that call the package, and not just its command, keep up with it."""

import importlib

import pytest

from benchmarks import checkpoint_stall, large_corpus, large_table, tabular
from tests.support import ROOT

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


def test_boosting_learns_from_a_runs_own_split(tmp_path):
    pytest.importorskip("sklearn")
    tabular.write_table("wine", path := tmp_path / "wine.csv")
    assert tabular.boost(path, seed=0) > 0.8


def test_the_timed_save_writes_a_checkpoint(tmp_path):
    _, tensors = checkpoint_stall.make_state(megabytes=4)
    start, wait = checkpoint_stall.make_method("train, thread", tensors, tmp_path)
    start(1)
    wait()
    assert (tmp_path / "checkpoints" / "step-1" / "manifest.json").exists()
