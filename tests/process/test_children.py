"""Forks and helper processes. Each case runs in a new interpreter, which has no other thread."""

import os
import subprocess
import sys
import textwrap

import psutil
import pytest

from tests.support import wait_for

PRELUDE = """
import os, signal, sys, time
from trainer.process.children import ForkedProcess, HelperProcess
from trainer.process.signals import STOP_SIGNALS
"""
HELPER = """
import time
from trainer.errors import RunError, refuse
from trainer.process.children import serve

def answer(request, emit):
    print("not a reply")
    emit("heard", what=request["do"])
    if request["do"] == "sleep":
        time.sleep(600)
    if request["do"] == "refuse":
        raise refuse("key", "No.")
    if request["do"] == "fail":
        raise RunError("It failed.")
    return request

serve(answer)
"""


@pytest.fixture
def start(tmp_path):
    (tmp_path / "helper.py").write_text(HELPER)

    def start(code):
        (tmp_path / "main.py").write_text(PRELUDE + textwrap.dedent(code))
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        environ = {name: text for name, text in os.environ.items() if name != "PYTHONUNBUFFERED"}
        return subprocess.Popen(
            [sys.executable, tmp_path / "main.py"], text=True, env=environ, **pipes
        )

    return start


def printed(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out.splitlines(), err


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_fork_reports_how_it_ended_and_never_returns_to_its_parents_code(start):
    lines, errors = printed(
        start("""
        print("buffered")
        for work in (lambda: print("child", flush=True) or 7, lambda: 1 / 0, lambda: None):
            child = ForkedProcess(work)
            child.watch()
            print(child.poll(), child.wait(), child.kill())
        child = ForkedProcess(signal.pause)
        print(child.poll(), child.kill())
        """)
    )
    assert lines == ["buffered", "child", "7 7 7", "1 1 1", "1 1 1", "None -9"]
    assert "ZeroDivisionError" in errors


def test_only_a_stoppable_fork_acts_on_a_stop_signal_however_early(start):
    lines, _ = printed(
        start("""
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: print("the parent's handler", flush=True))
            for stoppable in (False, True):
                reading, writing = os.pipe()
                child = ForkedProcess(lambda: os.read(reading, 1)[0], stoppable=stoppable)
                child.send_signal(number)
                os.write(writing, bytes([3]))
                print(child.wait() == (-number if stoppable else 3))
        """)
    )
    assert lines == ["True"] * 8


def test_a_fork_has_only_the_descriptors_that_it_keeps(start):
    lines, _ = printed(
        start("""
        kept, other = (os.open(__file__, os.O_RDONLY) for _ in range(2))
        sys.stderr = os.fdopen(os.dup(1), "w", buffering=1)
        def work():
            print(*(len(os.pread(each, 5, 0)) for each in (kept, other)), file=sys.stderr)
            return 0
        ForkedProcess(work, keep=[kept]).wait()
        ForkedProcess(work).wait()
        """)
    )
    assert lines == ["5 0", "5 5"]


def test_children_and_theirs_end_when_their_parent_is_killed(start):
    with start("""
        def tell(pid):
            os.write(1, b"%d\\n" % pid)
        def work():
            tell(os.getpid())
            ForkedProcess(lambda: tell(os.getpid()) or time.sleep(600)).wait()
        ForkedProcess(work)
        helper = HelperProcess("helper")
        helper.ask({"do": "sleep"}, lambda event, what: tell(helper.process.pid))
        """) as parent:
        try:
            pids = [int(parent.stdout.readline()) for _ in range(3)]
            assert not any(map(has_ended, pids))
        finally:
            parent.kill()
    wait_for(lambda: all(map(has_ended, pids)))


def test_a_helper_passes_on_answers_events_and_errors_and_outlasts_stop_signals(start):
    lines, _ = printed(
        start("""
        helper = HelperProcess("helper")
        for number in STOP_SIGNALS:
            os.kill(helper.process.pid, number)
        for do in ("refuse", "fail", "echo"):
            try:
                print(helper.ask({"do": do}, lambda event, what: print(event, what)))
            except Exception as error:
                print(type(error).__name__, error)
        helper.close()
        print(helper.alive)
        """)
    )
    assert lines == [
        *("heard refuse", "InputError key: No."),
        *("heard fail", "RunError It failed."),
        *("heard echo", "{'do': 'echo'}", "False"),
    ]
