"""Patience starts after the warm-up, and `restore_best` holds to the run's end."""

from tests.launcher import fit, interrupt
from tests.support import SMALL, events, logged, summary, weights

EAGER = (*SMALL, "sink.compile=false", "eval_every=10")
NEVER_BETTER = (
    *(*EAGER, "schedule.warmup=300", "steps=1000"),
    "callbacks.reduce_lr_on_plateau={patience:2,min_delta:50}",
    "callbacks.early_stopping={patience:3,min_delta:50}",
)


def test_no_patience_is_used_up_within_the_warm_up_even_across_a_stop(tmp_path):
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    fit(whole, *NEVER_BETTER)
    assert [event["step"] for event in events(whole, "lr_reduced")] == [320]
    assert summary(whole)["steps"] == 330

    assert interrupt(stopped, *NEVER_BETTER, at=50) < 300
    fit(stopped)
    assert weights(stopped) == weights(whole)
    assert summary(stopped)["exact"]


RUINED_LATE = (*EAGER, "callbacks.lr_milestones={at:[40],rates:[1]}")
RESTORING = "callbacks.early_stopping={patience:99,restore_best:true}"


def test_a_run_that_reaches_its_length_restores_the_best(tmp_path):
    run_dir, short = tmp_path / "run", tmp_path / "short"
    assert "the best weights are the result" in fit(run_dir, *RUINED_LATE, RESTORING, "steps=60")
    ended = summary(run_dir)
    assert (ended["steps"], ended["result_step"], ended["reason"]) == (60, 40, None)
    assert ended["metrics"]["valid/loss"] == min(v for _, v in logged(run_dir, "valid/loss"))
    fit(short, *RUINED_LATE, RESTORING, "steps=40")
    assert weights(run_dir) == weights(short)

    fit(short, "steps=60")
    assert weights(run_dir) == weights(short)
    assert summary(short)["exact"]


def test_best_weights_that_one_long_run_would_not_have_seen_are_not_exact(tmp_path):
    fit(tmp_path / "run", *RUINED_LATE, RESTORING, "steps=35")
    fit(tmp_path / "run", "steps=60")
    (reason,) = summary(tmp_path / "run")["inexact_reasons"]
    assert "closing evaluation of step 35" in reason
