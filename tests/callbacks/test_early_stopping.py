"""With neither `epochs` nor `steps`, a run stops early and its result is the best weights."""

import shutil
import signal

import pytest

from tests.launcher import fit, interrupt
from tests.support import SMALL, logged, summary, weights
from trainer.callbacks.early_stopping import EarlyStopping
from trainer.engine.objective import Objective
from trainer.schema.callbacks.deciders import EarlyStoppingSpec

EVERY, PATIENCE = 50, 6
NOISY = (*SMALL, "optimizer.lr=0.05", "sink.compile=false", f"eval_every={EVERY}")
OPEN_ENDED = (*NOISY, f"callbacks.early_stopping.patience={PATIENCE}")


@pytest.fixture(scope="module")
def stopped_early(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("early") / "run"
    fit(run_dir, *OPEN_ENDED)
    return run_dir


def test_the_result_is_the_weights_of_the_best_evaluation(stopped_early, tmp_path):
    best_step, best_loss = min(logged(stopped_early, "valid/loss"), key=lambda row: row[1])
    result = summary(stopped_early)
    assert (result["result_step"], result["steps"]) == (best_step, best_step + PATIENCE * EVERY)
    assert result["metrics"]["valid/loss"] == best_loss
    assert result["reason"] == f"valid/loss has not improved in {PATIENCE} evaluations"

    fit(tmp_path / "run", *NOISY, f"steps={best_step}")
    assert weights(stopped_early) == weights(tmp_path / "run")


def test_a_kill_in_the_middle_of_the_patience_changes_nothing(stopped_early, tmp_path):
    run_dir, expected = tmp_path / "run", summary(stopped_early)
    first_miss = expected["result_step"] + EVERY
    step = interrupt(run_dir, *OPEN_ENDED, at=first_miss + 45, by=signal.SIGKILL)
    assert first_miss <= step < expected["steps"]

    fit(run_dir)
    assert logged(run_dir, "valid/loss") == logged(stopped_early, "valid/loss")
    assert weights(run_dir) == weights(stopped_early)
    assert summary(run_dir)["exact"]


def test_more_patience_lets_a_stopped_run_go_on(stopped_early, tmp_path):
    run_dir = shutil.copytree(stopped_early, tmp_path / "run")
    fit(run_dir, f"callbacks.early_stopping.patience={PATIENCE + 1}")
    result = summary(run_dir)
    assert result["steps"] == result["result_step"] + (PATIENCE + 1) * EVERY


def test_a_larger_length_goes_on_past_an_early_stop(tmp_path):
    run_dir = tmp_path / "run"
    never = ("callbacks.early_stopping.patience=1", "callbacks.early_stopping.min_delta=50")
    fit(run_dir, *NOISY, *never, "steps=1000")
    assert summary(run_dir)["steps"] == 2 * EVERY
    fit(run_dir, "steps=2000")
    assert (summary(run_dir)["steps"], summary(run_dir)["exact"]) == (4 * EVERY, False)


def test_a_closing_evaluation_uses_up_no_patience(tmp_path):
    never = ("callbacks.early_stopping.patience=2", "callbacks.early_stopping.min_delta=50")
    fit(tmp_path / "run", *NOISY, *never, f"steps={EVERY + 5}")
    fit(tmp_path / "run", "steps=1000")
    assert summary(tmp_path / "run")["steps"] == 3 * EVERY


def test_the_best_weights_are_scored_on_a_new_objective(tmp_path):
    run_dir = tmp_path / "run"
    fit(run_dir, *SMALL, "steps=200")
    worse = ("steps=203", "optimizer.lr=1", "task.metrics=[f1]", "objective.metric=valid/f1")
    fit(run_dir, *worse)
    assert "best weights, of step 200" in fit(run_dir, "mode=eval", "weights=best")


def test_the_objective_may_be_one_to_maximize(tmp_path):
    fit(tmp_path / "run", *NOISY, "eval_every=10", "objective.metric=valid/accuracy")
    best_step, best = max(logged(tmp_path / "run", "valid/accuracy"), key=lambda row: row[1])
    result = summary(tmp_path / "run")
    assert (result["result_step"], result["metrics"]["valid/accuracy"]) == (best_step, best)


@pytest.mark.parametrize(
    ("values", "min_delta", "stops_at"),
    [
        ([3, 2, 2, 2], 0, 3),
        ([3, 4, 2, 4, 1, 0], 0, None),
        ([3, 2.75, 2.5], 0.5, 2),
        ([3, 2.75, 2.25, 2], 0.5, None),
        ([3, float("nan"), float("-inf")], 0, 2),
    ],
)
def test_what_counts_as_an_improvement(values, min_delta, stops_at):
    spec = EarlyStoppingSpec(patience=2, min_delta=min_delta)
    callback, state = EarlyStopping(spec, Objective("valid/loss", False, min_delta)), {}
    stops = (i for i, v in enumerate(values) if callback.after_eval(state, {"valid/loss": v}))
    assert next(stops, None) == stops_at
