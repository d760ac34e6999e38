"""A hook that raises is a fault of the step that it was called for."""

from pathlib import Path

import pytest

from tests.launcher import fit
from tests.support import SMALL, events
from trainer.errors import RunError


def fail_once(moment):
    if moment.step == 4 and not Path("failed").exists():
        Path("failed").touch()
        raise KeyError("colour")


@pytest.mark.parametrize("event", ["on_train_step_begin", "on_train_step_end", "on_train_end"])
def test_the_fault_names_the_hooks_step_and_its_own_error(event, run_dir):
    hook = f"callbacks.hooks.{event}={__name__}.fail_once"
    said = fit(run_dir, *SMALL, "sink.compile=false", "steps=4", hook)
    assert "Rank 0 raised KeyError: 'colour' (step 4)." in said
    [fault] = events(run_dir, "fault")
    assert (fault["kind"], fault["step"]) == ("exception", 4)
    assert "in fail_once" in fault["stack"]


def give_up(moment):
    raise RunError("The licence has run out.")


def test_an_error_that_ends_a_run_does_so_from_a_hook_too(run_dir):
    hook = f"callbacks.hooks.on_train_begin={__name__}.give_up"
    said = fit(run_dir, *SMALL, "sink.compile=false", "steps=4", hook, status=1)
    assert "The licence has run out." in said
    assert not events(run_dir, "fault")
