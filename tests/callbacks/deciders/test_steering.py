"""Callbacks that change the rate, choose evaluations and call the user's functions."""

import signal

import pytest

from tests.launcher import fit, interrupt, train
from tests.support import SMALL, events, logged, summary, weights
from trainer.builder.deciders import notices
from trainer.builder.plan import build_plan
from trainer.config.request import load_request
from trainer.errors import InputError

EAGER = (*SMALL, "sink.compile=false")
THREE_STEP_EPOCHS = (*EAGER, "batch_size=500")
IMPATIENT = (
    *EAGER,
    *("optimizer.lr=0.05", "steps=5000", "eval_every=25"),
    "callbacks.reduce_lr_on_plateau={patience:2,factor:0.5,min_delta:0.1}",
    "callbacks.early_stopping={patience:9,min_delta:0.1,restore_best:true}",
)


def rates(run_dir):
    return [rate for _, rate in logged(run_dir, "lr")]


def test_a_kill_in_the_middle_of_both_patiences_changes_nothing(tmp_path):
    clean, killed = tmp_path / "clean", tmp_path / "killed"
    fit(clean, *IMPATIENT)
    expected = summary(clean)
    assert expected["steps"] == expected["result_step"] + 9 * 25
    assert len(set(rates(clean))) > 3

    step = interrupt(killed, *IMPATIENT, at=expected["result_step"] + 65, by=signal.SIGKILL)
    assert expected["result_step"] < step < expected["steps"]
    fit(killed, "sink.size=7")
    assert rates(killed) == rates(clean)
    assert weights(killed) == weights(clean)
    assert summary(killed)["exact"]


def test_all_ranks_decide_alike_through_a_recovery(tmp_path):
    clean, hurt = tmp_path / "clean", tmp_path / "hurt"
    two = (*IMPATIENT, "parallel.workers=2", "callbacks.early_stopping.patience=3")
    fit(clean, *two)
    step = summary(clean)["steps"] - 20
    assert events(clean, "lr_reduced")[0]["step"] < step
    fit(hurt, *two, f"fault_tolerance.inject=[{{kind:kill,step:{step},rank:0}}]")
    assert summary(hurt)["faults"] == 1
    assert rates(hurt) == rates(clean)
    assert weights(hurt) == weights(clean)


def test_the_training_loss_can_be_monitored_without_a_validation_set(tmp_path):
    keys = "callbacks.early_stopping={monitor:train/loss,patience:1,min_delta:50,restore_best:true}"
    fit(tmp_path / "run", *THREE_STEP_EPOCHS, "data.valid=0", "epochs=9", "eval_every=2", keys)
    assert (summary(tmp_path / "run")["steps"], summary(tmp_path / "run")["result_step"]) == (4, 2)


@pytest.mark.parametrize(
    ("keys", "factors"),
    [
        ("lr_milestones={at:[2,5],factor:0.5}", [1, 1, 0.5, 0.5, 0.5, 0.25, 0.25]),
        ("lr_milestones={at:[1epochs,2epochs],rates:[6e-3,0]}", [1, 1, 1, 2, 2, 2, 0]),
        ("lr_function.function=functions.halve_late", [1, 1, 1, 0.5, 0.5, 0.5, 0.5]),
    ],
)
def test_the_rate_changes_where_it_is_told_to(keys, factors, run_dir):
    fit(run_dir, *THREE_STEP_EPOCHS, "steps=7", f"callbacks.{keys}")
    assert rates(run_dir) == pytest.approx([3e-3 * factor for factor in factors])


def test_a_rate_function_that_fails_late_is_refused_or_else_loses_no_step(run_dir):
    keys = (*THREE_STEP_EPOCHS, "callbacks.lr_function.function=functions.too_short_a_table")
    assert "For step 7 it raised IndexError" in fit(run_dir, *keys, "steps=9", status=2)
    assert not run_dir.exists()
    open_ended = (*keys, "fault_tolerance.max_recoveries=0", f"run_dir={run_dir}")
    train(*open_ended, cwd=run_dir.parent, status=1)
    assert "callbacks.lr_function.function: For step 7" in summary(run_dir)["reason"]
    assert summary(run_dir)["saved_step"] == 6


def test_a_reduction_tells_the_rate_that_is_then_used(run_dir):
    plateau = "callbacks.reduce_lr_on_plateau={patience:1,factor:0.5,min_delta:50}"
    milestones = "callbacks.lr_milestones={at:[2],factor:0.1}"
    fit(run_dir, *THREE_STEP_EPOCHS, "steps=4", "eval_every=1", plateau, milestones)
    told = [event["lr"] for event in events(run_dir, "lr_reduced")]
    assert told[:2] == pytest.approx([1.5e-4, 7.5e-5]) == rates(run_dir)[2:]


@pytest.mark.parametrize(
    ("key", "idle", "active"),
    [
        ("evaluate_at.epochs", "[3]", "[2,3]"),
        ("lr_milestones.at", "[2epochs]", "[5,99]"),
        ("reduce_lr_on_plateau.min_lr", "3e-3", "1e-3"),
    ],
)
def test_a_key_that_will_do_nothing_gets_a_note(key, idle, active):
    def notes(value):
        spec = load_request([*THREE_STEP_EPOCHS, "epochs=2", f"callbacks.{key}={value}"]).spec
        return list(notices(build_plan(spec, None)))

    assert [key.partition(".")[0] in note for note in notes(idle)] == [True]
    assert not notes(active)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("callbacks.early_stopping.mode", "callbacks.early_stopping.direction"),
        ("callbacks.flops.computility", "callbacks.flops.peak"),
        ("amp_level", "precision"),
    ],
)
def test_an_option_of_mindspore_leads_to_our_key(theirs, ours):
    with pytest.raises(InputError) as caught:
        load_request([*SMALL, f"{theirs}=1"])
    assert f"Did you mean {ours}?" in caught.value.problems[0].reason


def test_milestones_are_the_step_schedule_bit_for_bit_and_a_late_one_is_inexact(tmp_path):
    listed, stepped = tmp_path / "listed", tmp_path / "stepped"
    fit(listed, *EAGER, "steps=9", "callbacks.lr_milestones={at:[3,6],factor:0.5}")
    fit(stepped, *EAGER, "steps=9", "schedule={type:step,every:3,gamma:0.5}")
    assert weights(listed) == weights(stepped)
    fit(stepped, "steps=12", "callbacks.lr_milestones.at=[1]")
    assert "lr_milestones" in summary(stepped)["inexact_reasons"][0]


@pytest.mark.parametrize(("only", "steps"), [("true", [4, 6, 12]), ("false", [4, 5, 6, 10, 12])])
def test_evaluations_happen_where_they_are_listed(only, steps, run_dir):
    keys = f"callbacks.evaluate_at={{epochs:[2],steps:[4],only:{only}}}"
    fit(run_dir, *THREE_STEP_EPOCHS, "epochs=4", "eval_every=5", keys)
    assert [step for step, _ in logged(run_dir, "valid/loss")] == steps


def test_hooks_are_called_in_order_and_need_trust_on_resume(run_dir):
    names = ["train", "train_epoch", "train_step", "eval"]
    hooks = [f"callbacks.hooks.on_{n}_{e}=functions.note" for n in names for e in ("begin", "end")]
    fit(run_dir, *THREE_STEP_EPOCHS, "steps=6", "eval_every=6", "callbacks.hooks.every=2", *hooks)
    heard = [line.split() for line in (run_dir / "heard.txt").read_text().splitlines()]
    assert ", ".join(f"{line[0][3:].replace('train_', '')} {line[1]}" for line in heard) == (
        "begin 1, epoch_begin 1, step_begin 2, step_end 2, epoch_end 3, "
        "epoch_begin 4, step_begin 4, step_end 4, step_begin 6, step_end 6, "
        "eval_begin 6, eval_end 6, epoch_end 6, end 6"
    )
    assert heard[-3][2:] == ["2", "0", "valid/loss", "valid/accuracy", "train/loss"]
    assert "trust_code=true" in fit(run_dir, "steps=7", status=2)


def test_a_stop_that_one_rank_asks_for_stops_all(run_dir):
    keys = "callbacks.hooks={on_train_step_end:functions.stop_from_rank_one,every:4,ranks:all}"
    fit(run_dir, *EAGER, "steps=100", "parallel.workers=2", keys)
    assert (summary(run_dir)["status"], summary(run_dir)["steps"]) == ("finished", 12)


def test_what_needs_the_data_or_the_code_is_refused_at_launch(run_dir):
    said = fit(
        run_dir,
        *(*EAGER, "steps=1", "callbacks.reduce_lr_on_plateau.monitor=acuracy"),
        "callbacks.hooks={on_eval_end:functions.halve_late,on_train_end:functions.nose}",
        status=2,
    )
    assert all(word in said for word in ("valid/accuracy", "halve_late(moment)", "note"))
    keys = "lr_function.function=functions.no_number", "on_request_exit.export=model.onx"
    keys += ("on_request_exit.config_file=.",)
    said = fit(run_dir, *EAGER, "steps=1", *(f"callbacks.{key}" for key in keys), status=2)
    assert all(word in said for word in ("'fast'", "on_request_exit.export", ".onnx", "a folder"))
    assert not run_dir.exists()


@pytest.mark.parametrize(
    ("keys", "subject"),
    [
        ("steps=1 callbacks.lr_milestones={}", "lr_milestones.at"),
        ("steps=1 callbacks.lr_milestones.at=[5,2]", "lr_milestones.at"),
        ("steps=1 callbacks.lr_milestones.at=[1epochs,900]", "lr_milestones.at"),
        ("steps=1 callbacks.lr_milestones={at:[1,2],rates:[0.1]}", "lr_milestones.rates"),
        ("steps=1 callbacks.hooks={}", "callbacks.hooks"),
        ("steps=1 callbacks.reduce_lr_on_plateau={} eval_every=5s", "eval_every"),
        ("steps=1 callbacks.reduce_lr_on_plateau={} data.valid=0", "data.valid"),
        ("callbacks.evaluate_at.epochs=[1]", "evaluate_at.only"),
        ("logging.level=debug logging.ranks=[1]", "logging.ranks"),
    ],
)
def test_settings_that_cannot_work_are_refused(keys, subject):
    with pytest.raises(InputError) as caught:
        load_request([*SMALL, *keys.split()])
    assert [subject in problem.subject for problem in caught.value.problems] == [True]
