"""`mode=check sink.compile=true` fills the compile cache."""

import pytest

from tests import support
from tests.interchange.test_continued_job import distance, saved, words
from tests.launcher import train


def test_only_true_compiles_and_then_the_graphs_that_the_workers_need(command, monkeypatch):
    parts = []
    compile_step = "trainer.engine.replicated_sink.compile_step"
    monkeypatch.setattr(compile_step, lambda part, _: parts.append(getattr(part, "func", part)))
    assert ", compiled" in command("+experiment=mine mode=check steps=1000000")
    assert not parts
    printed = command("+experiment=mine mode=check sink.compile=true parallel.workers=2")
    assert [part.__name__ for part in parts] == ["contribute", "apply"]
    assert "will find it in the cache" in printed


@pytest.mark.slow
@pytest.mark.parametrize(("job", "workers"), [("adam", 1), ("centralized", 2)])
def test_training_then_needs_no_compiler(tmp_path, job, workers):
    asked = words(job, "sink.compile=true", f"parallel.workers={workers}")
    cache = {"TRAIN_CACHE": str(tmp_path / "cache")}
    train(*asked, "mode=check", cwd=tmp_path, env=cache)
    train(*asked, "run_dir=run", cwd=tmp_path, env=cache | {"CXX": str(tmp_path / "absent")})
    assert not support.events(tmp_path / "run", "compile_failed")
    assert distance(tmp_path / "run", saved(job, 40)) < 1e-5
