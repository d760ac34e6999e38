"""Whole runs: several workers, faults, resumes, and what `weights=` gives."""

import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests import launcher, support
from tests.engine.precision.running import MLP, RESTLESS, Run
from tests.injection import assert_identical, fit, inject
from trainer.builder.trained import open_trained
from trainer.config.request import load_request

EVERYTHING = (*RESTLESS, "ema.decay=0.9", "recompute=true")
REPRODUCIBLE = (*EVERYTHING, "steps=40", "micro_batch_size=16", "parallel.reproducible=true")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("alone") / "run", *REPRODUCIBLE).dir


def scales(run_dir):
    rows = support.rows(run_dir / "metrics.jsonl")
    return [(row["loss_scale"], row["skipped_updates"]) for row in rows]


def test_overflows_are_logged_and_are_no_faults(alone):
    logged = scales(alone)

    assert len(logged) == 40
    assert logged[0] == (5e5, 1)
    assert logged[10][1] < logged[-1][1] < 20
    assert not support.events(alone, "fault")


def test_workers_and_faults_change_no_bit(alone, tmp_path):
    faults = inject(("nonfinite", 15, 1), ("kill", 25, 0))
    run = fit(tmp_path / "run", *REPRODUCIBLE, "parallel.workers=2", "sink.size=3", faults)

    assert run.faults() == [("nonfinite", 1), ("kill", 0)]
    assert scales(run.dir) == scales(alone)
    assert_identical(run.dir, alone)


def test_an_overflow_on_one_rank_is_skipped_by_all(tmp_path):
    # Only the one wild label's gradient overflows, and only one rank has that example.
    rows = "".join(f"{n % 7},{n % 5},{n % 3 + 1e6 * (n == 500)}\n" for n in range(1024))
    (tmp_path / "wild.csv").write_text(f"a,b,label\n{rows}")
    data = f"data.path={tmp_path / 'wild.csv'}", "data.valid=0", "task=regression", "model=mlp"
    words = *data, "batch_size=16", "epochs=1", "precision=fp16", "precision.init_loss_scale=32768"
    run = fit(tmp_path / "run", *words, "parallel.workers=2", "fault_tolerance.verify_every=1")

    assert set(scales(run.dir)) == {(32768, 0), (16384, 1)}
    assert not run.faults()  # a rank that had updated, or kept its scale, would differ


def test_the_average_is_what_a_run_delivers(alone):
    def chosen(*words):
        request = load_request(["mode=eval", f"run_dir={alone}", *words])
        return open_trained(request.spec).model.state_dict()["fc1.weight"]

    result = load_file(alone / "model.safetensors")["fc1.weight"]

    for words in ([], ["weights=last"], ["weights=best"], ["weights=40"]):
        assert torch.equal(chosen(*words), result), words
    for words in (["weights=last"], ["weights=40"]):
        assert not torch.equal(chosen(*words, "ema.evaluate=false"), result), words


def test_a_resume_may_switch_them_off_and_on(alone, tmp_path):
    folder = shutil.copytree(alone, tmp_path / "run")

    for words in (["steps=42", "precision=bf16", "ema.decay=null"], ["steps=44", *EVERYTHING]):
        run = fit(folder, *words)
        reasons = " ".join(row["reason"] for row in run.events("inexact"))
        assert "precision.type" in reasons
        assert "ema.decay" in reasons
    assert not support.summary(folder)["exact"]


@pytest.mark.slow
def test_a_compiled_sink_decides_as_an_eager_one():
    eager = Run(*MLP, *EVERYTHING).to(12)
    first, second = (Run(*MLP, *EVERYTHING, compiled=True).to(12, size) for size in (1, 5))

    assert first.bits() == second.bits()
    assert None in first.norms
    assert first.scaling == eager.scaling
    torch.testing.assert_close(first.losses, eager.losses, rtol=0.01, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("model", ["cnn", "gpt"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_processor_without_the_units_trains_too(models, tmp_path, model, precision, compiled):
    plain = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "ATEN_CPU_CAPABILITY": "avx2"}
    plain["TRAIN_CACHE"] = str(tmp_path / "cache")
    words = [*models[model], f"precision={precision}", f"sink.compile={compiled}", "steps=40"]
    launcher.train(*words, "device=cpu", "log_every=1", "run_dir=run", cwd=tmp_path, env=plain)

    losses = [row["train/loss"] for row in support.rows(tmp_path / "run" / "metrics.jsonl")]
    expected = [total / count for total, count in Run(*models[model]).to(1).losses]
    assert losses[:1] == pytest.approx(expected, rel=0.02)
    assert support.rows(tmp_path / "run" / "metrics.jsonl")[-1].get("skipped_updates", 0) < 20
    assert not support.events(tmp_path / "run", "compile_failed")
