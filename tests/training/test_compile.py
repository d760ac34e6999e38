"""The compiled step's cache, and going on without a compiler."""

import os
import shutil
import signal

import pytest

from tests.support import events, summary
from tests.training.launcher import SMALL, fit, interrupt, weights

# The graph is that of the compiled runs in test_exactness.py, so the session builds it once.
COMPILED = (*SMALL, "steps=300", "sink.compile=true")
NO_COMPILER = {"CXX": "/nowhere/g++"}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("compiled") / "run"
    fit(run_dir, *COMPILED)
    assert not events(run_dir, "compile_failed")
    return run_dir


def test_a_warm_cache_needs_no_compiler_even_for_other_numbers(compiled, tmp_path):
    numbers = "optimizer.lr=0.1 optimizer.weight_decay=0.5 seed=3 schedule=linear steps=20"
    fit(tmp_path / "run", *COMPILED, *numbers.split(), env=NO_COMPILER)
    assert not events(tmp_path / "run", "compile_failed")


def test_a_damaged_library_is_rebuilt(compiled, tmp_path):
    libraries = tmp_path / "cache" / "compiled"
    shutil.copytree(
        f"{os.environ['TRAIN_CACHE']}/compiled", libraries, ignore=shutil.ignore_patterns(".*")
    )
    damage = b"\x7fELF and no more"
    for library in libraries.glob("*.so"):
        library.write_bytes(damage)

    fit(tmp_path / "run", *COMPILED, env={"TRAIN_CACHE": str(libraries.parent)})
    assert not events(tmp_path / "run", "compile_failed")
    assert weights(tmp_path / "run") == weights(compiled)
    assert sum(library.read_bytes() != damage for library in libraries.glob("*.so")) == 1


def test_without_a_compiler_the_run_says_so_once_and_goes_on_eagerly(tmp_path):
    env = NO_COMPILER | {"TRAIN_CACHE": str(tmp_path / "empty")}
    output = fit(tmp_path / "run", *COMPILED, env=env)
    assert output.count("runs eagerly") == 1
    assert "no C++ compiler (/nowhere/g++)" in output
    fit(tmp_path / "eager", *COMPILED, "sink.compile=false")
    assert weights(tmp_path / "run") == weights(tmp_path / "eager")


def test_a_compiled_run_that_goes_on_eagerly_is_inexact(compiled, tmp_path):
    run_dir = tmp_path / "run"
    step = interrupt(run_dir, *COMPILED, at=30, by=signal.SIGTERM)
    fit(run_dir, env=NO_COMPILER | {"TRAIN_CACHE": str(tmp_path / "empty")})
    reasons = summary(run_dir)["inexact_reasons"]
    assert reasons == [f"sink.compile went from true to false after step {step}"]


def test_the_compiled_step_makes_no_update_from_a_nonfinite_gradient(compiled, tmp_path):
    run_dir = tmp_path / "run"
    fit(run_dir, *COMPILED, "fault_tolerance.inject=[{kind: nonfinite, step: 40}]")
    assert [(e["kind"], e["step"]) for e in events(run_dir, "fault")] == [("nonfinite", 40)]
    assert weights(run_dir) == weights(compiled)


def test_a_compiled_run_that_diverges_fails(compiled, tmp_path):
    run_dir = tmp_path / "run"
    assert "non-finite at step" in fit(run_dir, *COMPILED, "optimizer.lr=1e12", status=1)
    assert not (run_dir / "model.safetensors").exists()
