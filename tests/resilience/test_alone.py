"""One worker is supervised too. With no replica, its newest state is on disk."""

from pathlib import Path

from tests import injection, launcher, support
from tests.injection import Trap, assert_identical, fail, fit, inject

ALONE = ("steps=120", "checkpoint.every=20", "checkpoint.background=none")


def test_each_fault_goes_back_no_further_than_it_must(folder, undisturbed):
    faults = [
        ("kill", 10, 0),
        ("kill", 30, 0),
        ("hang", 50, 0),
        ("exception", 70, 0),
        ("memory", 90, 0),
        ("nonfinite", 110, 0),
    ]
    run = fit(folder, *ALONE, "fault_tolerance.hang_timeout=3s", inject(*faults))

    assert run.faults() == [(kind, 0) for kind, _, _ in faults]
    assert [row["step"] for row in run.events("recovered")] == [0, 20, 40, 69, 80, 109]
    assert_identical(folder, undisturbed(*ALONE))


def fail_once_in_mid_update():
    """In step 30, once the weights have moved and before the optimizer's state has."""
    marker = Path("torn")

    def tear(step, operands, *_):
        completed = step.learner.state.progress.step + int(operands.step_cursor)
        if completed == 29 and not marker.exists():
            marker.touch()
            operands.weights.add_(1)
            fail()

    launcher.precede("trainer.engine.step:Step._update", tear)


def test_a_half_applied_update_is_never_saved(folder, undisturbed):
    run = fit(folder, *ALONE, prepare=fail_once_in_mid_update)

    assert "Rank 0 raised ValueError: a trap's exception" in run.output
    assert [row["step"] for row in run.events("recovered")] == [20]
    assert_identical(folder, undisturbed(*ALONE))


def test_an_exception_in_an_evaluation_loses_no_step_and_no_row(folder, undisturbed):
    run = fit(folder, *ALONE, traps=[Trap(injection.EVALUATING, fail)])

    assert [(row["step"], row["steps_lost"]) for row in run.events("recovered")] == [(45, 0)]
    assert_identical(folder, undisturbed(*ALONE))


def test_an_exception_is_saved_before_the_run_fails(folder):
    faults = inject(("exception", 35, 0))
    fit(folder, *ALONE, "fault_tolerance.replace_workers=false", faults, status=1)

    assert support.summary(folder)["saved_step"] == 34
