"""The compiled step's cache, and going on without a compiler."""

import os
import re
import shutil
import signal

import pytest
import torch

from tests.engine.precision.running import plan_of
from tests.launcher import fit, interrupt, train
from tests.support import DIGITS, ROOT, SMALL, events, logged, summary, weights
from trainer.checkpoint.format.migration import migrate_progress
from trainer.engine import compile as compiling
from trainer.engine.compile import ARITHMETIC, has_native_back_end
from trainer.resilience import exactness
from trainer.state import Progress

# The graph is that of the compiled runs in test_exactness.py, so the session builds it once.
COMPILED = (*SMALL, "steps=300", "sink.compile=true")
NO_COMPILER = {"CXX": "/nowhere/g++"}
native = pytest.mark.skipif(not has_native_back_end(), reason="this torch has its own cache")
KILLED_ONCE = """#!/bin/sh
case "$*" in *step.cpp*) mkdir "$0.killed" 2>/dev/null && kill -KILL $$ ;; esac
exec g++ "$@"
"""


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("compiled") / "run"
    fit(run_dir, *COMPILED)
    assert not events(run_dir, "compile_failed")
    return run_dir


@native
@pytest.mark.parametrize("compiles", ["true", "false"])
def test_a_warm_or_eager_run_imports_no_compiler_even_for_other_numbers(
    compiled, compiles, tmp_path
):
    numbers = "optimizer.lr=0.1 optimizer.weight_decay=0.5 seed=3 schedule=linear steps=20"
    words = *COMPILED, *numbers.split(), f"sink.compile={compiles}", "run_dir=run"
    env = {**os.environ, **NO_COMPILER, "PYTHONPROFILEIMPORTTIME": "1"}
    imports = train(*words, cwd=tmp_path, env=env).stderr
    assert not events(tmp_path / "run", "compile_failed")
    assert " torch.nn\n" in imports
    assert not re.findall(r" (torch\._dynamo|torch\._inductor|sympy)\n", imports)


@pytest.mark.slow
@native
def test_a_damaged_library_is_rebuilt_though_the_compiler_is_killed(compiled, tmp_path):
    compiler = tmp_path / "g++"
    compiler.write_text(KILLED_ONCE)
    compiler.chmod(0o755)
    libraries = tmp_path / "cache" / "compiled"
    shutil.copytree(
        f"{os.environ['TRAIN_CACHE']}/compiled", libraries, ignore=shutil.ignore_patterns(".*")
    )
    damage = b"\x7fELF and no more"
    for library in libraries.glob("step_*.so"):
        library.write_bytes(damage)

    env = {"TRAIN_CACHE": str(libraries.parent), "CXX": str(compiler), "TMPDIR": str(tmp_path)}
    # Not forked, as Inductor reads CXX when it is imported.
    train(*COMPILED, "run_dir=run", cwd=tmp_path, env=os.environ | env)
    assert (tmp_path / "g++.killed").exists()
    assert summary(tmp_path / "run")["exact"]
    assert weights(tmp_path / "run") == weights(compiled)
    assert sum(library.read_bytes() != damage for library in libraries.glob("step_*.so")) == 1


def nothing_cached(folder):
    return NO_COMPILER | {"TRAIN_CACHE": str(folder / "empty"), "TMPDIR": str(folder)}


@native
def test_without_a_compiler_the_run_says_so_once_goes_on_eagerly_and_is_inexact(tmp_path):
    fit(tmp_path / "run", *COMPILED, "steps=20", env=nothing_cached(tmp_path))
    output = fit(tmp_path / "run", "steps=300", env=nothing_cached(tmp_path))
    assert summary(tmp_path / "run")["inexact_reasons"] == [
        "sink.compile is true, but the step could not be compiled here and ran eagerly"
    ]
    assert output.count("runs eagerly") == 1
    assert "no C++ compiler (/nowhere/g++)" in output
    fit(tmp_path / "eager", *COMPILED, "sink.compile=false")
    assert weights(tmp_path / "run") == weights(tmp_path / "eager")


@native
def test_a_compiled_run_that_goes_on_eagerly_is_inexact(compiled, tmp_path):
    run_dir = tmp_path / "run"
    step = interrupt(run_dir, *COMPILED, at=30, by=signal.SIGTERM)
    fit(run_dir, env=nothing_cached(tmp_path))
    reasons = summary(run_dir)["inexact_reasons"]
    assert reasons == [f"sink.compile went from true to false after step {step}"]


def without_the_native_back_end():
    compiling.NATIVE_TORCH = ()


@pytest.mark.slow
def test_torch_compile_agrees_with_an_eager_step_and_repeats_its_bits(tmp_path):
    (tmp_path / "text.txt").write_text(DIGITS.read_text()[:20000])
    model = "model={type:gpt,layers:1,width:16,heads:1,dropout:0.1}"
    words = "data.path=text.txt", "data.context=64", model, "batch_size=32", "device=cpu"
    words += "threads=2", "steps=20", "log_every=1", "checkpoint.every=5"
    faults = "fault_tolerance.inject=[{kind: nonfinite, step: 4}, {kind: kill, step: 12}]"
    for name, more in {"clean": (), "hit": (faults,), "eager": ("sink.compile=false",)}.items():
        command = *words, "sink.compile=true", *more, f"run_dir={name}"
        train(*command, cwd=tmp_path, prepare=without_the_native_back_end)
        assert not events(tmp_path / name, "compile_failed")
    assert len(events(tmp_path / "hit", "fault")) == 2
    assert weights(tmp_path / "hit") == weights(tmp_path / "clean")
    losses, eager = (dict(logged(tmp_path / name)) for name in ("clean", "eager"))
    assert losses == pytest.approx(eager, rel=1e-4)


def test_torchs_private_names_stand_in_one_module_and_the_native_back_end():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    found = {path for path in (ROOT / "trainer").rglob("*.py") if private.search(path.read_text())}
    assert {path.name for path in found if path.parent.name != "kernels"} == {"torch_internals.py"}


def another_torch():
    torch.__version__ = "2.13.99"


def another_processor():
    capabilities = {**torch.cpu.get_capabilities(), "avx1024": True}
    torch.cpu.get_capabilities = lambda: capabilities


def more_cores():
    capabilities = {**torch.cpu.get_capabilities(), "num_logical_cores": 999}
    torch.cpu.get_capabilities = lambda: capabilities


@pytest.mark.parametrize(
    ("move", "causes"),
    [
        (another_torch, ["the version of torch"]),
        (another_processor, ["the kind of processor"]),
        (more_cores, []),
    ],
)
def test_a_run_that_goes_on_under_other_arithmetic_is_inexact(tmp_path, move, causes):
    fit(tmp_path / "run", *SMALL, "steps=5")
    train("run_dir=run", "steps=9", cwd=tmp_path, prepare=move)
    found = summary(tmp_path / "run")
    assert [reason.partition(" went from")[0] for reason in found["inexact_reasons"]] == causes
    assert found["exact"] == (not causes)


def test_hosts_of_two_kinds_are_inexact_from_the_first_step():
    machines = [{"the kind of GPU": name} for name in ("B", "A", "B")]
    progress, now = Progress(), exactness.machine_keys(machines)
    for _ in range(2):
        exactness.adopt(progress, now, 9, exactness.mishaps(False, machines))
    assert progress.inexact == ["the kind of GPU differs between the hosts"]


@pytest.mark.parametrize("compiles", [True, False])
def test_a_run_from_before_our_kernels_goes_on_exactly_only_if_it_is_eager(compiles):
    spec = plan_of(*SMALL, "sink.fast_kernels=false").spec
    now = exactness.conditions(spec, exactness.shaping_keys(spec), 1, compiles, last_step=9)
    stored = {"step": 5, "conditions": {k: v for k, v in now.items() if "kernels" not in k}}
    progress = Progress(**migrate_progress(stored))
    reason = f"the version of the compiled kernels went from 1 to {ARITHMETIC} after step 5"
    assert exactness.adopt(progress, now, last_step=9) == [reason] * compiles
    assert exactness.adopt(progress, now, last_step=9) == []


def test_the_compiled_step_makes_no_update_from_a_nonfinite_gradient(compiled, tmp_path):
    run_dir = tmp_path / "run"
    fit(run_dir, *COMPILED, "fault_tolerance.inject=[{kind: nonfinite, step: 40}]")
    assert [(e["kind"], e["step"]) for e in events(run_dir, "fault")] == [("nonfinite", 40)]
    assert weights(run_dir) == weights(compiled)


def test_a_compiled_run_that_diverges_fails(compiled, tmp_path):
    run_dir = tmp_path / "run"
    assert "non-finite at step" in fit(run_dir, *COMPILED, "optimizer.lr=1e12", status=1)
    assert not (run_dir / "model.safetensors").exists()
