"""Grids, from the command to the results."""

import shlex
import shutil

import pytest

from tests.support import DIGITS, events, summary
from tests.sweep.results import column, launches, results
from trainer.cli import main
from trainer.config.request import load_request
from trainer.rundir.lock import locked
from trainer.rundir.paths import RunDir


def test_a_failed_point_does_not_end_the_rest(sweep, tmp_path):
    printed = sweep("optimizer.lr=1e30,1e-4,1e-2", "objective.metric=valid/accuracy", status=1)
    (directory,) = (tmp_path / "runs" / "digits").iterdir()
    failed, slow, best = results(directory)
    assert (failed["status"], failed["valid/accuracy"]) == ("failed", "")
    assert "non-finite" in failed["reason"]
    assert "non-finite" in (directory / failed["directory"] / "train.log").read_text()
    winner = directory / best["directory"]
    accuracy = summary(winner)["metrics"]["valid/accuracy"]
    assert float(best["valid/accuracy"]) == accuracy > float(slow["valid/accuracy"])

    (line,) = [line for line in printed.splitlines() if line.startswith("predict")]
    words = shlex.split(line.replace("FILE", shlex.quote(str(DIGITS))))[2:]
    assert load_request(words).spec.run_dir == str(winner)
    assert main.run(words) == 0
    assert main.run(["+experiment=digits", "steps=4", "run_dir=alone"]) == 0
    weights = [(run / "model.safetensors").read_bytes() for run in (winner, tmp_path / "alone")]
    assert weights[0] == weights[1]


def test_a_sweep_is_extended_and_trained_further(sweep, tmp_path):
    words = ("run_dir=s", "threads=auto", "schedule=constant")
    sweep(*words, "seed=0,")
    assert "finished" in sweep(*words, "seed=1,0", "mode=check").splitlines()[-2]
    sweep(*words, "seed=1,0")
    assert launches(tmp_path / "s") == {"seed=0": 1, "seed=1": 1}
    sweep(*words, "seed=0,", "steps=6")
    assert column(tmp_path / "s", "steps_trained") == ["6"]
    assert [row["key"] for row in events(tmp_path / "s" / "seed=0", "config_changed")] == ["steps"]

    assert "seed=0" in sweep(*words, "seed=0,1,2", "model.hidden=[3]", status=2)
    with locked(RunDir(tmp_path / "s" / "seed=1")):
        assert "Another train command" in sweep(*words, "seed=0,1", "steps=8", status=2)
    assert "single run" in sweep("run_dir=s/seed=0", "steps=6", status=2)


def test_folds_are_averaged(sweep, tmp_path):
    printed = sweep("run_dir=s", "data.folds=2", "data.fold=range(2)")
    first, second = map(float, column(tmp_path / "s", "valid/loss"))
    assert first != second
    assert f"\n1     {(first + second) / 2:.5g} ± " in printed


def test_each_point_has_a_mirror_of_its_own(sweep, tmp_path, monkeypatch):
    monkeypatch.setenv("VAULT", str(tmp_path / "vault"))
    words = ("run_dir=s", "seed=0,1", "checkpoint.mirror=${oc.env:VAULT}")
    sweep(*words)
    assert sorted(path.name for path in (tmp_path / "vault").glob("seed*")) == ["seed=0", "seed=1"]
    assert "${oc.env:VAULT}/seed=1" in (tmp_path / "s" / "seed=1" / "config.yaml").read_text()
    before = results(tmp_path / "s")
    shutil.rmtree(tmp_path / "s" / "seed=1")
    sweep(*words)
    assert results(tmp_path / "s") == before


def test_points_that_reach_their_time_limit_are_resumable(sweep, tmp_path):
    words = ("run_dir=s", "seed=0,", "steps=1e9", "sink.compile=false", "time_limit=0.2s")
    assert "the same command, with run_dir=s" in sweep(*words, status=75)
    assert column(tmp_path / "s", "status") == ["stopped"]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("optimizer.lr=0.1,-1 seed=0,1", "In the point optimizer.lr=-1 seed=0, and 1 more."),
        ("data.label=label,lable", "In the point data.label=lable."),
        ("objective.metric=valid/loss,valid/acuracy", 'Did you mean "valid/accuracy"?'),
        ("seed=0,1 optimizer.lrr=1", "1 problem in the sweep"),
        ("seed=0,1 mode=drill", "A sweep trains"),
        ("seed=0,1 mode=check output=r.yaml", "writes no recipe"),
        ("seed=0,1 parallel.nodes=2", "one host"),
        ("seed=0,1 hydra.sweep.dri=x", "Did you mean hydra.sweep.dir"),
        ("seed=0,1 hydra.job.chdir=true", "where the command is typed"),
        ("seed=0,1 pause_at=0.5", "hydra/sweeper=halving"),
        ("seed=0,1 hydra/launcher=submitit_local hydra.launcher.mem=1", "'mem'"),
        ("seed=0,1 hydra/launcher=submitit_locl", 'Did you mean "submitit_local"?'),
        ("seed=0,1 hydra.launcher.n_jobs=0", "at least 1"),
        ("seed=0,1 hydra.sweeper.n_trials=3", "n_trials"),
    ],
)
def test_a_bad_point_is_refused_before_any_training(sweep, tmp_path, line, reason):
    assert reason in sweep("run_dir=s", *line.split(), status=2)
    assert not list(tmp_path.iterdir())


def test_another_file_of_results_is_not_overwritten(sweep, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    assert "no sweep wrote" in sweep("run_dir=.", "seed=0,1", status=2)
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_check_lists_the_points_and_writes_nothing(sweep, tmp_path):
    printed = sweep("mode=check", "run_dir=s", "optimizer=sgd,adam", "task.loss=auto,")
    names = [line.split()[-1] for line in printed.splitlines() if " new " in line]
    assert names == ["optimizer=sgd,task.loss=auto", "optimizer=adam,task.loss=auto"]
    assert not list(tmp_path.iterdir())


def test_several_values_need_the_flag(capsys):
    for word in ("seed=0,1", "optimizer=sgd,adam", "hydra/sweeper=optuna"):
        assert main.run(["+experiment=digits", word]) == 2
        assert "add -m" in capsys.readouterr().err.lower()
