"""The recipes that bring code of their own run from any folder, and a kill changes no bit."""

import wave

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests.launcher import train
from tests.support import events, rows, summary

QUICK = "epochs=null", "steps=12", "eval_every=6", "log_every=4", "device=cpu", "sink.compile=false"
KILL = "fault_tolerance.inject=[{kind:kill,step:8}]", "checkpoint.every=5"


def survives_a_kill(home, *words):
    """Return the names that were logged."""
    train(*words, *QUICK, "run_dir=whole", cwd=home)
    train(*words, *QUICK, *KILL, "run_dir=killed", cwd=home)
    assert events(home / "killed", "fault") and summary(home / "killed")["exact"]
    whole, killed = (load_file(home / name / "model.safetensors") for name in ("whole", "killed"))
    torch.testing.assert_close(killed, whole, rtol=0, atol=0)
    assert summary(home / "killed")["metrics"] == summary(home / "whole")["metrics"]
    return {name for row in rows(home / "whole" / "metrics.jsonl") for name in row}


def test_vae(tmp_path):
    logged = survives_a_kill(tmp_path, "+experiment=vae")
    assert {"train/kl", "valid/kl", "valid/reconstruction"} <= logged


def test_distillation(tmp_path):
    train("+experiment=teacher", *QUICK, "run_dir=runs/teacher", cwd=tmp_path)
    logged = survives_a_kill(tmp_path, "+experiment=distillation")
    assert {"train/soft_loss", "train/hard_loss", "valid/accuracy"} <= logged
    result = load_file(tmp_path / "killed" / "model.safetensors")
    for name, tensor in load_file(tmp_path / "runs" / "teacher" / "model.safetensors").items():
        assert torch.equal(result[f"teacher.{name}"], tensor)


def test_two_heads(tmp_path):
    logged = survives_a_kill(tmp_path, "+experiment=two_heads")
    assert {"train/naming_loss", "train/drawing_loss", "valid/accuracy"} <= logged
    np.savez(tmp_path / "new.npz", top=np.zeros((5, 3, 8)), bottom=np.ones((5, 3, 8)))
    question = "mode=predict", "run_dir=whole", "input=new.npz", "output=answers.npz"
    train("+experiment=two_heads", *question, cwd=tmp_path)
    answers = np.load(tmp_path / "answers.npz")
    assert (answers["digit"].shape, answers["middle"].shape) == ((5,), (5, 2, 8))


@pytest.fixture
def tones(tmp_path):
    draw = np.random.default_rng(0)
    for name, pitch in {"low": 0.2, "high": 0.9}.items():
        (folder := tmp_path / "tones" / name).mkdir(parents=True)
        for take in range(20):
            sound = np.sin(np.arange(draw.integers(1000, 3000)) * pitch * draw.uniform(0.9, 1.1))
            with wave.open(str(folder / f"{take}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                file.writeframes((sound * 2**14).astype("<i2").tobytes())
    return "data.folder=tones", "data.samples=2000", "batch_size=8"


def test_spoken_digits(tmp_path, tones):
    logged = survives_a_kill(tmp_path, "+experiment=spoken_digits", *tones)
    assert {"valid/accuracy", "valid/worst_class_accuracy"} <= logged
