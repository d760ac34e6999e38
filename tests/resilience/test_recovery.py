"""Three workers with dropout and a compiled sink of 16: every fault leaves the same bits."""

import os
import re
import signal
from datetime import timedelta

import psutil
import pytest

from tests import injection, support
from tests.injection import Run, Trap, assert_identical, fit, hang, inject
from trainer.distributed import torch_group

LAST_STEP = 600
THREE = ("parallel.workers=3", "sink.compile=true", f"steps={LAST_STEP}")
IMPATIENT = "fault_tolerance.hang_timeout=3s"

OUR_LINE = re.compile(
    r"(run|task|data|model|length|workers|report|predict|resume)  |step \d|valid/|Fault: "
    r"|Recovered in |Finished |The baseline "
)


@pytest.fixture
def reference(undisturbed):
    return undisturbed(*THREE)


def assert_quiet(run):
    """Gloo reports a dead peer on its own, at length."""
    assert [line for line in run.output.splitlines() if not OUR_LINE.match(line)] == []


def test_kills_from_outside(folder, reference):
    with Run(folder, *THREE, leash=0) as run:
        for step, victims in [(50, [0]), (130, [1]), (210, [2]), (290, [0, 2])]:
            run.spare()
            run.reach(step)
            run.strike(*(run.ranks()[rank] for rank in victims))
        os.kill(run.spare(), signal.SIGKILL)
        run.until(lambda: run.events("spare_lost"))
        spare = run.spare()
        run.reach(400)
        survivors = run.ranks()
        run.strike(survivors.pop(1))
        assert run.ranks() == survivors | {1: spare}
        run.finish()

    assert sorted(run.faults()) == [("kill", rank) for rank in (0, 0, 1, 1, 2, 2)]
    recoveries = run.events("recovered")
    assert [row["source"] for row in recoveries] == ["replica"] * len(recoveries)
    assert max(row["steps_lost"] for row in recoveries) <= 1
    assert [row["step"] for row in run.events("checkpoint_saved")] == [LAST_STEP]
    assert not run.events("compile_failed")
    assert support.summary(folder)["faults"] == 6
    assert_identical(folder, reference)
    assert_quiet(run)


def test_all_at_once_go_back_to_the_start_or_to_a_checkpoint(folder, reference):
    with Run(folder, *THREE, "checkpoint.every=200", leash=0) as run:
        for step, saves in [(60, 0), (260, 1)]:
            run.reach(step)
            run.until(lambda saves=saves: len(run.events("checkpoint_saved")) == saves)
            for pid in run.ranks().values():  # or a quick recovery could come between the kills
                os.kill(pid, signal.SIGSTOP)
            run.strike(*run.ranks().values())
        run.finish()

    recoveries = [(row["source"], row["step"]) for row in run.events("recovered")]
    assert recoveries == [("start", 0), ("checkpoint", 200)]
    assert min(row["steps_lost"] for row in run.events("recovered")) >= 60
    assert_identical(folder, reference)


def test_a_stopped_rank_is_blamed_and_not_those_that_wait_for_it(folder, reference):
    traps = [Trap(injection.EVALUATING, hang, rank=0, step=300)]
    with Run(folder, *THREE, IMPATIENT, leash=0, traps=traps) as run:
        run.reach(100)
        run.strike(run.ranks()[1], by=signal.SIGSTOP)
        run.finish()

    assert run.faults() == [("hang", 1), ("hang", 0)]
    assert "in hang" in run.events("stack")[1]["stack"]
    assert_identical(folder, reference)


def test_kills_during_saves_and_evaluations(folder, reference):
    traps = [
        Trap(injection.EVALUATING, rank=0, step=40),
        Trap(injection.EVALUATING, rank=2, step=130),
        Trap(injection.SAVING, step=200),
        Trap(injection.COMPARING, rank=1, step=400),
        Trap(injection.EVALUATING, rank=1, step=LAST_STEP),
        Trap("trainer.checkpoint.directory:CheckpointDirectory.sweep", step=LAST_STEP),
        Trap(injection.STORING_THE_RESULT),
    ]
    run = fit(folder, *THREE, "checkpoint.every=200", "checkpoint.background=none", traps=traps)

    assert run.faults() == [("kill", rank) for rank in (0, 2, 0, 1, 1, 0, 0)]
    left = sorted(path.name for path in (folder / "checkpoints").iterdir())
    assert left == ["step-200", "step-400", "step-600"]
    assert_identical(folder, reference)
    assert_quiet(run)


def test_kills_during_recoveries(folder, reference):
    first = [("kill", step, 1) for step in (50, 150, 250, 350, 450)]
    traps = [
        Trap(injection.PUBLISHING_ITS_ADDRESS, rank=2, step=49),
        Trap(injection.CONNECTING, rank=0, step=149),
        Trap(injection.CONNECTING, rank=2, step=249),
        Trap(injection.SENDING_THE_STATE, rank=0, step=349),
        Trap(injection.SENDING_THE_STATE, rank=2, step=449),
    ]
    run = fit(folder, *THREE, inject(*first), traps=traps)

    assert run.faults() == [("kill", rank) for rank in (1, 2, 1, 0, 1, 2, 1, 0, 1, 2)]
    assert [row["steps_lost"] for row in run.events("recovered")] == [0] * 5
    assert_identical(folder, reference)
    assert_quiet(run)


def give_up_connecting_soon():
    torch_group._CONNECT_TIMEOUT = timedelta(seconds=2)  # Gloo waits five times as long


def test_a_connect_that_was_left_behind_ends_in_silence(folder):
    # Which end of a pair waits for the other depends on their ports, hence several tries.
    steps = range(40, 52, 2)
    traps = [Trap(injection.CONNECTING, rank=0, step=step - 1) for step in steps]
    command = ("parallel.workers=4", "steps=200", inject(*[("kill", step, 1) for step in steps]))
    with Run(folder, *command, leash=0, traps=traps, prepare=give_up_connecting_soon) as run:

        def most_threads():
            return max(psutil.Process(pid).num_threads() for pid in run.ranks().values())

        run.until(lambda: injection.last_logged_step(folder))
        before = most_threads()
        run.reach(steps.stop)
        run.until(lambda: most_threads() <= before)
        run.finish()

    assert_quiet(run)


def test_a_kill_while_the_first_group_forms_is_no_corruption(folder, reference):
    run = fit(folder, *THREE, traps=[Trap("trainer.resilience.exactness:adopt", rank=1)])

    assert run.faults() == [("kill", 1)]
    assert_identical(folder, reference)


def test_each_injected_kind(folder, reference):
    faults = [
        ("kill", 30, 0),
        ("exception", 70, 1),
        ("hang", 110, 2),
        ("nonfinite", 150, 1),
        ("memory", 190, 0),
        ("corrupt", 390, 2),
        ("disk_full", LAST_STEP, 0),
    ]
    run = fit(folder, *THREE, IMPATIENT, inject(*faults))

    assert run.faults() == [(kind, rank) for kind, _, rank in faults]
    recoveries = [(row.get("source"), row["steps_lost"]) for row in run.events("recovered")]
    assert recoveries == [*[("replica", 0)] * 5, ("snapshot", 189), (None, 0)]
    assert len(run.events("worker_started")) == 3 + 3, "the other kinds need no new process"
    assert "in _strike" in run.events("stack")[0]["stack"]
    assert_identical(folder, reference)


def test_a_bad_gradient_strikes_even_if_a_kill_ends_its_step_first(folder):
    run = fit(folder, "parallel.workers=2", "steps=8", inject(("nonfinite", 5, 1), ("kill", 5, 0)))
    assert run.faults() == [("kill", 0), ("nonfinite", 1)]


def test_a_corrupt_rank_that_dies_leaves_nothing_in_the_others(folder, undisturbed):
    run = fit(folder, *THREE, inject(("corrupt", 30, 1), ("kill", 35, 1)))

    assert run.faults() == [("corrupt", 1), ("kill", 1)]
    assert_identical(folder, undisturbed(*THREE))


def test_a_corrupt_state_reaches_no_checkpoint(folder, undisturbed):
    saving = (*THREE, "checkpoint.every=70", "checkpoint.keep=99")
    corruptions = [("corrupt", 70, 0), ("corrupt", 130, 1), ("corrupt", LAST_STEP, 0)]
    # The last one is found by the regroup after another rank's death, with no majority.
    run = fit(folder, *saving, inject(*corruptions, ("corrupt", 300, 0), ("kill", 300, 1)))

    assert [rank for kind, rank in run.faults() if kind == "corrupt"] == [0, 1, None, 0]

    def stored(run_dir):
        files = run_dir.glob("checkpoints/*/*.safetensors")
        return {(f.parent.name, f.name.partition(".")[0]): f.read_bytes() for f in files}

    assert len({step for step, _ in stored(folder)}) == 9
    assert stored(folder) == stored(undisturbed(*saving))
    assert_identical(folder, undisturbed(*saving))


def test_workers_die_with_the_supervisor_and_the_same_command_resumes(folder, reference):
    command = (*THREE, "checkpoint.every=100", "checkpoint.background=process")
    with Run(folder, *command, leash=0) as run:
        run.reach(130)
        run.until(lambda: run.events("checkpoint_saved"))
        os.kill(run.ranks()[2], signal.SIGSTOP)
        assert len(run.processes()) >= 5
        run.send_signal(signal.SIGKILL)
        run.finish(-signal.SIGKILL)

    assert [row["step"] for row in fit(folder, *command).events("resumed")] == [100]
    assert_identical(folder, reference)


def terminate_the_run_and_die():
    os.kill(os.getppid(), signal.SIGTERM)
    injection.die()


def test_sigterm_during_a_recovery_saves_the_survivors_state(folder, reference):
    command = (*THREE, inject(("kill", 100, 0)))
    traps = [Trap(injection.CONNECTING, terminate_the_run_and_die, rank=2, step=99)]
    fit(folder, *command, traps=traps, status=128 + signal.SIGTERM)
    summary = support.summary(folder)
    assert (summary["status"], summary["saved_step"]) == ("stopped", 99)

    assert not fit(folder, *command).faults(), "an injection fires once in a run"
    assert_identical(folder, reference)
