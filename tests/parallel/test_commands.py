"""Training, `eval` and `predict` under a layout, through the command."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests import launcher, support
from tests.launcher import fit
from tests.parallel.ranks import GPT, MLP, PIPELINE, SHARD, TABLE, TENSOR

QUICK = ("device=cpu", "steps=3", "fault_tolerance.spares=0")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = tmp_path_factory.mktemp("sharded") / "run"
    assert "layout     shard 2" in fit(run, *MLP, *QUICK, SHARD, "ema.decay=0.5")
    return run


def command(run, *words, status=0):
    return launcher.train(f"run_dir={run}", *words, cwd=run.parent, status=status)


def test_a_run_is_scored_whole_unless_the_command_names_a_layout(run):
    scores = support.summary(run)["metrics"]
    for layout in ([], [PIPELINE, "weights=last"]):
        said = command(run, "mode=eval", "output=scores.json", *layout).stdout
        assert ("sharded among 2 workers" in said) == bool(layout)
        found = json.loads((run.parent / "scores.json").read_text())
        assert found == pytest.approx(scores, abs=1e-6)


def test_predictions_are_those_of_the_whole_model(run):
    words = ("mode=predict", f"input={support.DIGITS}")
    whole, sharded = (command(run, *words, *layout).stdout for layout in ([], [SHARD, TENSOR]))
    assert whole.partition("\n")[0] == sharded.partition("\n")[0]
    tables = [np.loadtxt(text.splitlines()[1:], delimiter=",") for text in (whole, sharded)]
    assert len(tables[0]) == 1797
    np.testing.assert_allclose(*tables, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([SHARD, "weights=99"], "no checkpoint of this step"),
        (["parallel.pipeline=9"], "The nearest layouts that work"),
        (["parallel.layers=[fc1]"], "no use without parallel.pipeline"),
        (["parallel.shard=300"], "a host runs 256"),
    ],
)
def test_bad_input_is_refused(run, words, expected):
    assert expected in command(run, "mode=eval", *words, status=2).stderr


def test_damage_that_only_another_rank_meets_is_reported(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    last = max((copy / "checkpoints" / "step-3").glob("*.safetensors"))
    for file in (copy / "checkpoints" / "step-3").glob(f"*{last.name[-14:]}"):
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    failed = command(copy, "mode=eval", SHARD, "weights=3", status=1)
    assert "is damaged" in failed.stderr and "Traceback" not in failed.stderr


def test_a_sharded_model_starts_from_another_runs_weights(run, tmp_path):
    words = (*MLP, *QUICK, TENSOR, f"model.init_from={run}", "model.freeze=['fc1.*']")
    fit(tmp_path / "next", *words)
    before, after = (load_file(path / "model.safetensors") for path in (run, tmp_path / "next"))
    assert np.array_equal(before["fc1.weight"], after["fc1.weight"])
    assert 0 < np.abs(before["fc2.weight"] - after["fc2.weight"]).max() < 0.01


@pytest.mark.slow
def test_a_sharded_language_model_writes_the_same_text(tmp_path):
    fit(run := tmp_path / "run", *GPT, *QUICK, PIPELINE, "recompute=true")
    words = ("mode=predict", "prompt=the", "generate.tokens=20")
    whole = command(run, *words).stdout
    assert len(whole) > 20 and command(run, *words, SHARD, TENSOR, PIPELINE).stdout == whole


def test_a_loss_that_is_a_mean_is_scored_as_by_the_whole_model(tmp_path):
    model = ("model._target_=tests.engine.parts.Autoencoder", "task=from_model")
    fit(run := tmp_path / "run", *TABLE, *model, *QUICK, "data.valid=0.005")
    command(run, "mode=eval", "trust_code=true", "output=scores.json", SHARD)
    found = json.loads((tmp_path / "scores.json").read_text())
    assert found == pytest.approx(support.summary(run)["metrics"], abs=1e-6)
