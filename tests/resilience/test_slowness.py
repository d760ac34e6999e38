"""Slow work is no hang, however short `hang_timeout` is."""

import ctypes
import os
import time

from tests import injection
from tests.injection import Trap, fit

TWO = ("parallel.workers=2", "steps=60", "fault_tolerance.spares=0")
IMPATIENT = "fault_tolerance.hang_timeout=1s"


def dawdle():
    time.sleep(2)


def dawdle_in_native_code():
    """Holding the interpreter's lock, so that no heartbeat can be sent."""
    ctypes.PyDLL(None).sleep(2)


def hide_the_compiler():
    os.environ.update(CXX="no-such-compiler", TRAIN_CACHE="cache")


def test_slow_compiling_evaluating_and_saving(folder):
    traps = [
        Trap("trainer.engine.replicated_sink:compile_step", dawdle_in_native_code),
        Trap(injection.EVALUATING, dawdle, rank=1),
        Trap(injection.SAVING, dawdle),
        Trap(injection.STORING_THE_RESULT, dawdle_in_native_code),
    ]
    run = fit(folder, *TWO, IMPATIENT, "sink.compile=true", traps=traps, prepare=hide_the_compiler)

    assert not run.faults()
    assert len(run.events("compile_failed")) == 1


def wait_for_ever():
    time.sleep(10**6)


def test_slow_work_has_a_limit_of_its_own(folder):
    traps = [Trap(injection.EVALUATING, wait_for_ever, rank=1)]
    run = fit(folder, *TWO, "fault_tolerance.slow_timeout=4s", traps=traps)

    assert [row["reason"] for row in run.events("fault")] == ["has been evaluating for 4s"]
    assert run.faults() == [("hang", 1)]
