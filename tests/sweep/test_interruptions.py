"""Sweeps that are stopped or killed, as real processes."""

import contextlib
import functools
import signal
import threading

import psutil
import pytest

from tests.injection import STORING_THE_RESULT
from tests.launcher import Command, precede
from tests.support import events, rows, summary, wait_for
from tests.sweep.results import column, launches

ENDLESS = ("run_dir=s", "steps=1e9", "sink.compile=false")


def started(home, *words):
    return Command("-m", "+experiment=digits", *words, cwd=home)


def all_gone(processes):
    def gone(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(gone, processes))


def keep_from_finishing(names):
    def hold(run, *_, **__):
        if run.known_as.name in names:
            threading.Event().wait()

    precede(STORING_THE_RESULT, hold)


@pytest.mark.slow
def test_twelve_points_killed_halfway_give_the_same_metrics(sweep, tmp_path):
    grid = ("optimizer.lr=1e-3,1e-2", "model.dropout=0,0.4", "seed=range(3)", "steps=60")
    words = (*grid, "model.hidden=[16]", "checkpoint.every=20", "hydra.launcher.n_jobs=2")
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    sweep(*words, "run_dir=whole")

    later = column(whole, "directory")[6:]
    command = "-m", "+experiment=digits", *words, "run_dir=killed"
    hold = functools.partial(keep_from_finishing, later)
    with Command(*command, cwd=tmp_path, prepare=hold) as process:
        wait_for((killed / later[0] / "checkpoints" / "step-20" / "manifest.json").exists)
        offspring = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
        assert process.wait(60) == -signal.SIGKILL
    wait_for(lambda: all_gone(offspring), timeout=20)
    statuses = column(killed, "status")
    assert statuses.count("finished") >= 5 and statuses.count("pending") >= 2

    before = launches(killed)
    sweep(*words, "run_dir=killed")
    assert (killed / "results.csv").read_bytes() == (whole / "results.csv").read_bytes()
    for name, status in zip(column(whole, "directory"), statuses, strict=True):
        weights = [(each / name / "model.safetensors").read_bytes() for each in (whole, killed)]
        assert weights[0] == weights[1]
        assert status != "finished" or launches(killed)[name] == before[name]


def test_a_live_sweep_is_locked_and_a_signal_stops_it_resumably(sweep, tmp_path):
    first = tmp_path / "s" / "seed=0"
    with started(tmp_path, *ENDLESS, "seed=0,1,2", "hydra.launcher.n_jobs=1") as process:
        wait_for(lambda: rows(first / "metrics.jsonl"))
        assert "Another train command" in sweep(*ENDLESS, "seed=5,6", status=2)
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 128 + signal.SIGTERM
    assert column(tmp_path / "s", "status") == ["stopped", "pending", "pending"]
    stopped = summary(first)
    assert stopped["saved_step"] == stopped["steps"]

    sweep(*ENDLESS, "seed=0,", f"steps={stopped['steps'] + 1}")
    assert [row["step"] for row in events(first, "resumed")] == [stopped["steps"]]


def test_a_killed_sweep_leaves_no_submitit_job(tmp_path):
    pytest.importorskip("submitit")
    point = tmp_path / "s" / "seed=0"
    with started(tmp_path, *ENDLESS, "seed=0,", "hydra/launcher=submitit_local") as process:
        wait_for(lambda: rows(point / "metrics.jsonl"), timeout=300)
        offspring = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
        assert process.wait(60) == -signal.SIGKILL
    wait_for(lambda: all_gone(offspring))
    stopped = summary(point)
    assert (stopped["status"], stopped["saved_step"]) == ("stopped", stopped["steps"])
