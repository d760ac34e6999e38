"""A run from its check to its end: exit statuses, the lock, and changes on resume."""

import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import yaml

from tests.launcher import PACED, PipedCommand, fit, interrupt, start
from tests.support import (
    DIGITS,
    SMALL,
    contents,
    events,
    logged,
    rows,
    saved_steps,
    summary,
    wait_for,
    weights,
)
from trainer.checkpoint.saver import Saver
from trainer.config.request import load_request
from trainer.errors import InputError
from trainer.launch.directory import refuse_foreign_files
from trainer.launch.finished import is_complete
from trainer.rundir.paths import RunDir
from trainer.schema.run import RunSpec

SHORT = (*SMALL, "steps=30")
ENDLESS = (*SMALL, "steps=100000000", "sink.compile=false")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("finished") / "run"
    return run_dir, fit(run_dir, *SHORT, "data.test=0.1")


@pytest.fixture
def finished(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def test_a_finished_run_leaves_its_files_and_says_what_to_type_next(original):
    run_dir, output = original
    result = summary(run_dir)
    assert (result["status"], result["steps"], result["exact"]) == ("finished", 30, True)
    assert {"valid/accuracy", "test/accuracy"} <= result["metrics"].keys()
    assert result["metrics"]["valid/loss"] == logged(run_dir, "valid/loss")[-1][1]
    assert weights(run_dir).keys() == {"fc1.weight", "fc1.bias", "fc2.weight", "fc2.bias"}
    assert saved_steps(run_dir) == [30]
    assert rows(run_dir / "events.jsonl")[-1]["event"] == "finished"
    assert "train mode=predict run_dir=run input=" in output
    assert "train run_dir=run steps=60" in output


def test_autos_are_saved_resolved(original):
    config = yaml.safe_load((original[0] / "config.yaml").read_text())
    assert (config["threads"], config["sink"]["compile"]) == (1, False)
    assert config["task"]["type"] == "classification"


@pytest.mark.parametrize("command", [(), (*SHORT, "data.test=0.1")], ids=["bare", "same"])
def test_a_finished_run_has_nothing_left_to_train(command, finished):
    before = contents(finished)
    assert "nothing left to train" in fit(finished, *command)
    assert contents(finished) == before


@pytest.mark.parametrize(
    ("change", "key"),
    [
        ("seed=1", "seed"),
        ("model.hidden=[8]", "model.hidden"),
        ("optimizer=sgd", "optimizer"),
        ("data.split_seed=5", "data.split_seed"),
        ("steps=20", "steps"),
    ],
)
def test_a_change_that_would_falsify_the_state_is_refused(change, key, finished):
    before = contents(finished)
    assert f"\n  {key}" in fit(finished, "steps=60", change, status=2)
    assert contents(finished) == before


def test_a_new_learning_rate_takes_effect_and_is_reported_for_good(finished):
    output = fit(finished, "steps=40", "optimizer.lr=0.01")
    changes = {e["key"]: (e["old"], e["new"]) for e in events(finished, "config_changed")}
    assert changes == {"steps": (30, 40), "optimizer.lr": (0.003, 0.01)}
    assert [rate for _, rate in logged(finished, "lr")] == [0.003] * 30 + [0.01] * 10
    reason = "optimizer.lr went from 0.003 to 0.01 after step 30"
    assert reason in output

    fit(finished, "steps=50")
    assert (summary(finished)["exact"], summary(finished)["inexact_reasons"]) == (False, [reason])


def test_a_new_batch_size_goes_on_from_the_same_example(finished):
    fit(finished, "epochs=1", "batch_size=100")
    # 1,797 rows less 20% and 10% leave about 1,258, of which 120 were consumed.
    assert summary(finished)["steps"] == 30 + 12
    assert summary(finished)["inexact_reasons"] == ["batch_size went from 4 to 100 after step 30"]


def test_stretching_a_cosine_schedule_is_inexact(tmp_path):
    run_dir = tmp_path / "run"
    fit(run_dir, *SHORT, "schedule=cosine")
    assert "The cosine schedule now spans 60 steps" in fit(run_dir, "steps=60")
    assert dict(logged(run_dir, "lr"))[31] == pytest.approx(0.003 / 2)
    reasons = summary(run_dir)["inexact_reasons"]
    assert reasons == ["the run's length went from 30 to 60 after step 30"]


def test_a_live_run_is_locked_until_its_process_dies(tmp_path):
    run_dir = tmp_path / "run"
    with start(run_dir, *ENDLESS, *PACED) as live:
        live.reach(50)
        assert "Another train command" in fit(run_dir, status=2)
        live.reach(300)
    # Leaving the block killed it.
    step = saved_steps(run_dir)[-1]
    assert interrupt(run_dir, at=step + 5) >= step + 5


def test_the_time_limit_stops_a_run_and_counts_per_launch(tmp_path):
    run_dir = tmp_path / "run"
    interrupt(run_dir, *ENDLESS, at=1)
    for _ in range(2):
        before = saved_steps(run_dir)[-1]
        output = fit(run_dir, "time_limit=3s", "log_every=100", "checkpoint.every=null", status=75)
        assert "Stopped by time_limit=3s" in output
        assert summary(run_dir)["status"] == "stopped"
        assert summary(run_dir)["steps"] == saved_steps(run_dir)[-1] > before


def test_a_signal_to_the_worker_alone_stops_the_run(tmp_path):
    run_dir = tmp_path / "run"
    with start(run_dir, *ENDLESS, *PACED) as live:
        live.reach(10)
        os.kill(events(run_dir, "worker_started")[0]["pid"], signal.SIGTERM)
        live.finish(128 + signal.SIGTERM)
    assert summary(run_dir)["steps"] == saved_steps(run_dir)[-1]
    assert summary(run_dir)["faults"] == 0


@pytest.mark.parametrize("saving", ["checkpoint.every=null", "checkpoint.every=1000"])
def test_divergence_fails_clearly_and_replaces_no_good_checkpoint(saving, tmp_path):
    run_dir = tmp_path / "run"
    common = (*SMALL, "optimizer=sgd", "checkpoint.keep=1")
    fit(tmp_path / "healthy", *common, "steps=60")
    fit(run_dir, *common, "steps=30")
    good = contents(run_dir / "checkpoints")

    output = fit(run_dir, "steps=60", "optimizer.lr=1e12", saving, status=1)
    assert "non-finite at step" in output
    assert "Lower optimizer.lr" in output
    assert summary(run_dir)["status"] == "failed"
    assert contents(run_dir / "checkpoints") == good
    assert all(math.isfinite(loss) for _, loss in logged(run_dir))

    fit(run_dir, "optimizer.lr=3e-3")
    assert weights(run_dir) == weights(tmp_path / "healthy")
    assert summary(run_dir)["exact"]


@pytest.mark.parametrize("rate", ["1e12", "1e39"], ids=["loss overflows", "update overflows"])
def test_saving_every_step_of_a_divergence_leaves_the_good_run_as_it_was(rate, tmp_path):
    run_dir = tmp_path / "run"
    fit(run_dir, *SHORT, "optimizer=sgd", "checkpoint.every=1", "checkpoint.keep=1")
    result = weights(run_dir)
    assert "non-finite" in fit(run_dir, "steps=60", f"optimizer.lr={rate}", status=1)
    assert (saved_steps(run_dir), weights(run_dir)) == ([30], result)
    assert events(run_dir, "checkpoint_withheld")[0]["step"] == 31
    fit(run_dir, "optimizer.lr=3e-3")
    assert weights(run_dir) != result


@pytest.mark.parametrize(
    "name", ["model.safetensors", "preprocessing.json", "launch.json", "history.json"]
)
def test_a_directory_with_foreign_results_is_left_alone(name, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / name).write_text('{"mine": 1}')
    assert "would overwrite" in fit(tmp_path / "run", *SHORT, status=2)
    assert (tmp_path / "run" / name).read_text() == '{"mine": 1}'


def test_an_encrypted_result_with_no_run_is_left_alone_too(tmp_path):
    (tmp_path / "model.safetensors.enc").touch()
    with pytest.raises(InputError, match=r"model\.safetensors\.enc but no config"):
        refuse_foreign_files(RunDir(tmp_path), RunSpec(), [])


def test_a_result_without_its_config_is_not_taken_for_that_of_a_mirrored_run(finished, tmp_path):
    assert is_complete(load_request([f"run_dir={finished}"]), RunDir(finished))
    (finished / "config.yaml").unlink()
    words = [f"run_dir={finished}", *SHORT, f"checkpoint.mirror={tmp_path / 'mirror'}"]
    assert not is_complete(load_request(words), RunDir(finished))


@pytest.mark.parametrize(
    ("more", "killed"),
    [
        ((), False),
        ((), True),
        (("objective.metric=valid/accuracy",), False),
        (("callbacks.early_stopping.patience=50",), False),
        (("mode=check",), False),
    ],
)
def test_a_change_that_no_step_would_follow_is_refused(more, killed, finished):
    if killed:
        (finished / "summary.json").unlink()
    before = contents(finished)
    output = fit(finished, "optimizer.lr=0.5", *more, status=2)
    assert "finished with optimizer.lr=0.003" in output
    assert "valid/accuracy" not in output
    assert contents(finished) == before


def test_a_finished_run_refuses_other_data(finished, tmp_path):
    shorter = tmp_path / "shorter.csv"
    shorter.write_text("".join(DIGITS.read_text().splitlines(keepends=True)[:500]))
    assert "differ from the data" in fit(finished, f"data.path={shorter}", status=2)


def test_a_run_whose_checkpoints_are_gone_does_not_start_over(finished):
    shutil.rmtree(finished / "checkpoints")
    before = contents(finished)
    assert "no longer has a checkpoint" in fit(finished, "steps=60", status=1)
    assert contents(finished) == before


def test_a_wrong_key_changes_nothing(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name * 64)
    fit(tmp_path / "run", *SHORT, f"checkpoint.key_file={tmp_path / 'a'}")
    before = contents(tmp_path)
    output = fit(tmp_path / "run", "steps=60", f"checkpoint.key_file={tmp_path / 'b'}", status=2)
    assert "wrong key" in output
    assert contents(tmp_path) == before


def test_weights_of_undone_steps_do_not_pass_for_the_runs(tmp_path):
    run_dir = tmp_path / "run"
    interrupt(run_dir, *ENDLESS, "checkpoint.weights_only=true", at=70, by=signal.SIGKILL)
    fit(run_dir, "steps=30")
    assert saved_steps(run_dir) == [20, 30]
    assert "the run's result, of step 30" in fit(run_dir, "mode=eval")


def hold_a_save_until_released(moment):
    """A hook. It holds the worker inside its second save, past the check of the directory."""
    save = Saver.save

    def held(self, snapshot, *arguments):
        if snapshot.step == 40:
            Path("held").touch()
            wait_for(Path("released").exists)
        save(self, snapshot, *arguments)
        self.wait()  # the next check ends the run, and a save in the background with it

    Saver.save = held


@pytest.mark.parametrize(
    ("background", "steps"), [("none", 10**6), ("process", 10**6), ("thread", 40)]
)
def test_a_run_whose_directory_is_replaced_leaves_the_new_one_alone(
    background, steps, finished, tmp_path
):
    run_dir, gone = tmp_path / "live", tmp_path / "gone"
    keys = (
        *(f"steps={steps}", "checkpoint.every=20", f"checkpoint.background={background}"),
        f"callbacks.hooks.on_train_begin={__name__}.hold_a_save_until_released",
        *("callbacks.history={}", "callbacks.prometheus={}"),
    )
    with start(run_dir, *ENDLESS, *keys) as live:
        wait_for((tmp_path / "held").exists)
        run_dir.rename(gone)
        finished.rename(run_dir)
        before = contents(run_dir)
        (tmp_path / "released").touch()
        assert f"{run_dir} was moved or deleted" in live.finish(1)
    assert contents(run_dir) == before
    assert max(saved_steps(gone)) == 40


def test_a_finished_run_brings_its_mirror_up_to_date(tmp_path):
    fit(tmp_path / "run", *SHORT, f"checkpoint.mirror={tmp_path / 'mirror'}")
    (tmp_path / "mirror/model.safetensors").unlink()
    assert "nothing left to train" in fit(tmp_path / "run")
    assert weights(tmp_path / "mirror") == weights(tmp_path / "run")


def test_a_damaged_result_is_written_again(finished):
    result = weights(finished)
    os.truncate(finished / "model.safetensors", 100)
    fit(finished)
    assert weights(finished) == result


def test_a_time_limit_shorter_than_the_start_still_makes_progress(tmp_path):
    fit(tmp_path / "run", *ENDLESS, "time_limit=0.001s", status=75)
    assert saved_steps(tmp_path / "run")[-1] >= 1


def test_a_value_from_the_environment_is_stored_nowhere(tmp_path):
    key = "checkpoint.metadata.token=${oc.env:SECRET}"
    fit(tmp_path / "run", *SHORT, key, env={"SECRET": "correct-horse"})
    stored = b"".join(contents(tmp_path / "run").values())
    assert b"${oc.env:SECRET}" in stored
    assert b"correct-horse" not in stored


def test_check_writes_over_neither_data_nor_a_run(finished, tmp_path):
    table = shutil.copy(DIGITS, tmp_path)
    before = contents(tmp_path)
    for output in (table, finished / "config.yaml"):
        with PipedCommand("mode=check", *SHORT, f"output={output}", cwd=tmp_path) as launch:
            assert "output=" in launch.finish(2)
    assert contents(tmp_path) == before


def test_check_prints_the_plan_and_the_first_loss_and_creates_nothing(original, tmp_path):
    arguments = (*SHORT, "data.test=0.1", "sink.size=7", "eval_every=5", "checkpoint.every=9")
    with PipedCommand("mode=check", *arguments, cwd=tmp_path) as launch:
        output = launch.finish()
    for fact in (
        f"{64 * 16 + 16 + 16 * 10 + 10:,} parameters",
        "64 numeric columns",
        "30 steps",
        "up to 7 steps",
        "evaluates  every 5 steps",
        "saves      every 9 steps",
        f"a loss of {logged(original[0])[0][1]:.4g}.",
    ):
        assert fact in output
    assert not any(tmp_path.iterdir())


def test_check_writes_a_recipe_that_repeats_the_run(original, tmp_path):
    with PipedCommand(
        "mode=check", *SHORT, "data.test=0.1", "output=recipes/r.yaml", cwd=tmp_path
    ) as it:
        it.finish()
    assert str(DIGITS) in (tmp_path / "recipes" / "r.yaml").read_text()
    fit(tmp_path / "run", "+experiment=r")
    assert weights(tmp_path / "run") == weights(original[0])
