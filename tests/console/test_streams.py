"""Standard output and error that are not read, closed or full."""

import contextlib
import fcntl
import os
import re
import resource
import signal
import socket
import sys
from functools import partial

import pytest

from tests import launcher
from tests.launcher import Command
from tests.support import SMALL, logged, saved_steps, summary, wait_for

TALKATIVE = (*SMALL, "sink.compile=false", "callbacks.loss_monitor={}", "run_dir=run")


def small_pipe():
    reading, writing = os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    return reading, writing


def socket_pair():
    return [end.detach() for end in socket.socketpair()]


@contextlib.contextmanager
def unread(ends, *arguments, cwd):
    """A command whose output nobody reads, and the descriptor from which one could."""
    reading, writing = ends()
    try:
        with Command(*arguments, cwd=cwd, stdout=writing) as process:
            os.close(writing)
            yield process, reading
    finally:
        os.close(reading)


def chatter(moment):
    """A hook."""
    print("out " * 100)
    print("error " * 100, file=sys.stderr)


@pytest.mark.parametrize("ends", [small_pipe, socket_pair, os.openpty])
def test_a_run_that_is_not_read_trains_on_and_saves_on_a_signal(ends, tmp_path):
    run_dir = tmp_path / "run"
    talk = "logging.level=trace", "sink.size=1"
    with unread(ends, *TALKATIVE, *talk, "steps=100000000", cwd=tmp_path) as (process, _):
        wait_for(lambda: len(logged(run_dir)) > 1200)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 128 + signal.SIGTERM
    assert summary(run_dir)["steps"] == saved_steps(run_dir)[-1] > 1200
    assert summary(run_dir)["faults"] == 0


def test_a_reader_that_comes_back_gets_every_line_and_the_run_is_free_meanwhile(tmp_path):
    hook = f"callbacks.hooks.on_train_step_end={__name__}.chatter"
    with unread(small_pipe, *TALKATIVE, hook, "steps=300", cwd=tmp_path) as (process, reading):
        wait_for((tmp_path / "run/summary.json").exists)
        with (tmp_path / "run/.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
        output = b"".join(iter(partial(os.read, reading, 2**16), b"")).decode()
        assert process.wait(120) == 0
    assert re.findall(r"step (\d+)  train/loss", output) == [str(n) for n in range(1, 301)]
    assert (output.count("out out "), output.count("error error ")) == (300 * 50, 300 * 50)
    assert output.splitlines()[-1].startswith("resume ")


def flood(moment):
    """A hook."""
    print(f"{'x' * 999}\n" * 1000, end="")


def test_what_waits_for_a_reader_is_bounded(tmp_path):
    hook = f"callbacks.hooks.on_train_step_end={__name__}.flood"
    with unread(small_pipe, *TALKATIVE, hook, "steps=18", cwd=tmp_path) as (_, reading):
        wait_for((tmp_path / "run/summary.json").exists)
        output = b"".join(iter(partial(os.read, reading, 2**16), b""))
    assert len(output) < 2**24
    assert b"\nnote: Lines are left out" in output
    assert b"Finished after 18 steps" in output


def close(*descriptors):
    """As `>&-` does."""
    for descriptor in descriptors:
        os.close(descriptor)
        setattr(sys, ("stdin", "stdout", "stderr")[descriptor], None)


def hang_up(descriptor):
    reading, writing = os.pipe()
    os.dup2(writing, descriptor)
    os.close(reading), os.close(writing)


WRITE_A_FILE = {
    "+experiment=mine run_dir=other": "other/summary.json",
    "-m +experiment=mine seed=0,1 run_dir=sweep": "sweep/results.csv",
    "mode=check +experiment=mine output=out.yaml": "out.yaml",
    "mode=eval run_dir=run output=out.json": "out.json",
    "mode=predict run_dir=run input=new.csv output=out.csv": "out.csv",
    "mode=export run_dir=run output=out.ckpt": "out.ckpt",
    "mode=report run_dir=run output=out.html": "out.html",
}
ONLY_PRINT = [
    "--help",
    "--version",
    "mode=eval run_dir=run",
    "mode=predict run_dir=run input=new.csv",
    "mode=inspect input=run",
]


@pytest.mark.parametrize("words", WRITE_A_FILE)
@pytest.mark.parametrize(
    "harm", [partial(close, 1, 2), partial(hang_up, 1)], ids=["closed", "left"]
)
def test_a_command_that_writes_files_needs_no_reader(home, words, harm):
    assert not launcher.train(*words.split(), cwd=home, prepare=harm).stderr
    assert (home / WRITE_A_FILE[words]).stat().st_size


@pytest.mark.parametrize("words", ONLY_PRINT)
def test_an_answer_that_cannot_be_printed_is_a_failure(home, words):
    train = partial(launcher.train, *words.split(), cwd=home)
    closed = train(prepare=partial(close, 1), status=1)
    assert closed.stderr == "error: Standard output cannot be written: Bad file descriptor.\n"
    assert not train(prepare=partial(hang_up, 1), status=128 + signal.SIGPIPE).stderr


def test_a_full_standard_output_is_told(home):
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (200, 200))
    done = launcher.train(*ONLY_PRINT[3].split(), cwd=home, prepare=limit, status=1)
    assert done.stderr == "error: Standard output cannot be written: File too large.\n"


@pytest.mark.parametrize("harm", [partial(close, 2), partial(hang_up, 2)], ids=["closed", "left"])
def test_a_refusal_keeps_its_status_and_stays_out_of_the_output(home, harm):
    assert not launcher.train("epocs=3", cwd=home, prepare=harm, status=2).stdout


def test_a_new_interpreter_with_nothing_open_refuses_as_usual(tmp_path):
    shell = ["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *launcher.TRAIN]
    assert launcher.train("epocs=3", cwd=tmp_path, program=shell, status=2).returncode == 2
