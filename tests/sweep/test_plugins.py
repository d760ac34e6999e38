"""Optuna, and Hydra's submitit launcher: the real ones."""

import math
import pickle
import shutil
import statistics

import pytest
import yaml

from tests.sweep.results import column, launches, results
from trainer.cli import main

OPTUNA = ("run_dir=s", "hydra/sweeper=optuna")


@pytest.fixture
def search(sweep):
    pytest.importorskip("optuna")
    return lambda *words, status=0: sweep(*OPTUNA, *words, status=status)


def best_of(directory):
    return yaml.safe_load((directory / "optimization_results.yaml").read_text())


def test_a_search_averages_seeds_and_resumes(search, tmp_path):
    words = (
        *("optimizer.lr=tag(log,interval(1e-4,0.1))", "batch_size=interval(16,64)", "seed=0,1"),
        *("model.hidden=[8],[8,4]", "model.dropout=range(0,0.3,0.1)"),
        *("objective.metric=valid/accuracy", "hydra.sweeper.n_trials=3"),
        "hydra.sweeper.sampler.n_startup_trials=2",  # The third trial goes by the first two.
    )
    search(*words)
    directory = tmp_path / "s"
    rows = results(directory)
    assert [row["seed"] for row in rows] == ["0", "1"] * 3
    for row in rows:
        config = yaml.safe_load((directory / row["directory"] / "config.yaml").read_text())
        assert 1e-4 <= config["optimizer"]["lr"] == float(row["optimizer.lr"]) <= 0.1
        assert 16 <= config["batch_size"] == int(row["batch_size"]) <= 64
        assert config["model"]["hidden"] == yaml.safe_load(row["model.hidden"])
        assert config["model"]["dropout"] in (0, 0.1, 0.2)
    scores = [float(row["valid/accuracy"]) for row in rows]
    means = [statistics.fmean(scores[start : start + 2]) for start in (0, 2, 4)]
    assert best_of(directory)["best_value"] == max(means) > min(means)

    shutil.rmtree(directory / rows[1]["directory"])
    search(*words)
    assert results(directory) == rows
    assert list(launches(directory).values()) == [1] * 6


def test_a_file_for_hydras_plugin_holds_a_search(tmp_path, monkeypatch):
    pytest.importorskip("optuna")
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "conf" / "hparams_search").mkdir(parents=True)
    (folder / "rates.yaml").write_text(
        """# @package _global_
defaults:
  - override /hydra/sweeper: optuna
hydra:
  mode: MULTIRUN
  sweep: {dir: "searches/${seed}"}
  sweeper:
    _target_: hydra_plugins.hydra_optuna_sweeper.optuna_sweeper.OptunaSweeper
    storage: null
    study_name: null
    n_jobs: 1
    direction: minimize
    n_trials: 2
    sampler: {_target_: optuna.samplers.TPESampler, seed: 1234, n_startup_trials: 10}
    params:
      optimizer.lr: interval(0.0001, 0.1)
      batch_size: choice(32, 64, 128)
      model.dropout: 0.1,0.2
"""
    )
    assert (
        main.run(["+experiment=digits", "hparams_search=rates", "steps=4", "model.dropout=0"]) == 0
    )
    rows = results(tmp_path / "searches" / "0")
    assert [list(row)[:3] for row in rows] == [["optimizer.lr", "batch_size", "status"]] * 2
    best = min(rows, key=lambda row: float(row["valid/loss"]))
    assert best_of(tmp_path / "searches/0")["best_params"]["batch_size"] == int(best["batch_size"])


def test_a_failed_trial_is_the_worst(search, tmp_path):
    words = ("optimizer.lr=1e30,1e-2", "hydra.sweeper.n_trials=6", "hydra/sweeper/sampler=random")
    search(*words, status=1)
    by_rate = {row["optimizer.lr"]: row for row in results(tmp_path / "s")}
    assert by_rate["1e30"]["status"] == "failed"
    assert best_of(tmp_path / "s")["best_value"] == float(by_rate["1e-2"]["valid/loss"])


def test_a_drawn_point_that_is_wrong_fails_alone(search, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.sweep.space._MOST_CORNERS", 1)
    words = ("batch_size=64,8", "micro_batch_size=4,32", "hydra/sweeper/sampler=random")
    search(*words, "hydra.sweeper.n_trials=20", status=1)
    rows = results(tmp_path / "s")
    (failed,) = [row for row in rows if row["status"] != "finished"]
    assert (len(rows), failed["directory"]) == (4, "batch_size=8,micro_batch_size=32")
    assert "at most batch_size=8" in failed["reason"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("model.dropout=interval(0,1.5)", "model.dropout=1.5"),
        ("model.dropout=range(0,2,0.5)", "model.dropout=1.5"),
        ("model={_target_:torch.nn.Linear} seed=0,1", "nothing to search"),
        ("optimizer.lr=1,2 hydra.sweeper.sampler.sede=1", "sede"),
        ("optimizer.lr=1,2 seed=interval(0,9)", "averaged"),
        ("optimizer.lr=1,2 data.valid=0", "validation set"),
        ("optimizer.lr=1,2 hydra.sweeper.n_trials=1001", "at most 1,000 points"),
        ("optimizer.lr=1,2 hydra.sweeper.n_trials=x", "n_trials"),
        ("optimizer.lr=1,2 hydra.sweeper.direction=maximize", "minimize valid/loss"),
    ],
)
def test_a_bad_search_is_refused_before_any_training(search, tmp_path, line, reason):
    assert reason in search(*line.split(), status=2)
    assert not list(tmp_path.iterdir())


def test_a_missing_plugin_names_its_extra(sweep, monkeypatch):
    monkeypatch.setattr("trainer.extras.find_spec", lambda name: None)
    printed = sweep(*OPTUNA, "hydra/launcher=submitit_local", "seed=0,1", status=2)
    assert ".[optuna]" in printed and ".[submitit]" in printed


def test_slurm_is_refused_where_there_is_none(sweep, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no SLURM" in sweep("seed=0,1", "hydra/launcher=submitit_slurm", status=2)


@pytest.mark.slow
def test_submitit_jobs_return_their_objective(sweep, tmp_path):
    pytest.importorskip("submitit")
    directory = tmp_path / "it's a sweep"
    words = (f"run_dir={directory}", "optimizer.lr=1e30,1e-2", "hydra/launcher=submitit_local")
    sweep(*words, status=1)
    assert column(directory, "status") == ["failed", "finished"]
    files = directory.glob(".submitit/*/*_result.pkl")
    returned = {pickle.loads(file.read_bytes())[1].return_value for file in files}
    assert returned == {math.inf, float(column(directory, "valid/loss")[1])}
