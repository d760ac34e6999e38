"""When a run cannot go on, it says why and loses nothing."""

import errno
import os

from tests import injection, launcher, support
from tests.injection import Trap, assert_identical, fail, fit, inject

THREE = ("parallel.workers=3", "steps=60")
NO_REPLACEMENTS = "fault_tolerance.replace_workers=false"


def test_survivors_save_the_last_step_even_if_one_dies_at_it(folder, undisturbed):
    command = (*THREE, NO_REPLACEMENTS, inject(("kill", 25, 0)))
    run = fit(folder, *command, traps=[Trap(injection.SAVING)], status=1)

    assert "Rank 0 was killed by SIGKILL (step 25).\nfault_tolerance.replace_workers" in run.output
    summary = support.summary(folder)
    assert (summary["status"], summary["saved_step"]) == ("failed", 24)
    fit(folder, *command)
    assert_identical(folder, undisturbed(*THREE))


def test_nothing_is_saved_without_save_on_failure(folder):
    off = "fault_tolerance.save_on_failure=false"
    fit(folder, *THREE, NO_REPLACEMENTS, off, inject(("exception", 25, 1)), status=1)

    assert support.summary(folder)["saved_step"] is None


def test_a_failing_run_saves_the_verified_state_and_not_a_corrupt_one(folder, undisturbed):
    faults = inject(("corrupt", 24, 0), ("kill", 24, 2))
    command = (*THREE, NO_REPLACEMENTS, "fault_tolerance.verify_every=20", faults)
    run = fit(folder, *command, status=1)

    assert run.faults() == [("kill", 2), ("corrupt", None)]
    assert support.summary(folder)["saved_step"] == 20
    fit(folder, *command)
    assert_identical(folder, undisturbed(*THREE))


def test_max_recoveries_puts_the_first_cause_on_top(folder):
    faults = inject(("exception", 10, 1), ("kill", 20, 0), ("kill", 20, 2))
    run = fit(folder, *THREE, "fault_tolerance.max_recoveries=1", faults, status=1)

    first, *rest, last = support.summary(folder)["reason"].splitlines()
    assert first.startswith("Rank 1 raised RuntimeError: an injected exception (step 10).")
    assert "Traceback (most recent call last):" in rest
    assert "fault_tolerance.max_recoveries" in last
    assert first in run.output
    assert support.summary(folder)["saved_step"] == 19


def test_a_crash_loop_ends_by_itself(folder):
    always = Trap(injection.EVALUATING, fail, times=99)
    run = fit(folder, "parallel.workers=2", "steps=60", traps=[always], status=1)

    assert "raised ValueError: a trap's exception" in support.summary(folder)["reason"]
    assert "5 that got no further" in run.output
    assert support.summary(folder)["saved_step"] == 45


def test_workers_that_cannot_start_end_the_run(folder):
    run = fit(folder, *THREE, traps=[Trap(injection.STARTING, fail, times=99)], status=1)

    assert support.summary(folder)["reason"].startswith("A starting worker raised ValueError")
    assert not run.events("worker_started")


def allow_three_forks():
    forks = iter(range(3))

    def count():
        if next(forks, None) is None:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    launcher.precede("os:fork", count)


def test_with_no_replacement_to_be_had_it_saves_and_stops(folder):
    run = fit(folder, *THREE, inject(("kill", 25, 1)), prepare=allow_three_forks, status=1)

    assert "could not be started: Cannot allocate memory" in run.output
    assert support.summary(folder)["saved_step"] == 24


def test_with_no_replacement_to_be_had_it_may_shrink(folder, undisturbed):
    shrinking = ("fault_tolerance.shrink=true", inject(("kill", 25, 0)))
    run = fit(folder, *THREE, *shrinking, prepare=allow_three_forks)

    assert [row["workers"] for row in run.events("resized")] == [2]
    assert support.summary(folder)["inexact_reasons"] == [
        "the number of workers went from 3 to 2 after step 24"
    ]
    injection.assert_close(folder, undisturbed(*THREE))
