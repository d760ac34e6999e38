"""Runs a command in a fresh interpreter, shows what it prints, and passes an interrupt on."""

import codecs
import json
import os
import pickle
import selectors
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, TextIO

import cloudpickle

from trainer.api.words import Words
from trainer.errors import InputError, Problem, RunError, refuse
from trainer.plugins import describe

_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Job:
    """What the child is to do. It travels through a pipe, and is never stored."""

    mode: str
    words: list[str]
    code: dict[str, bytes]
    data: Mapping[str, Any]
    """By config key, a table or arrays."""


def run_job(mode: str, words: Words, data: Mapping[str, Any], quiet: bool = False) -> str | None:
    """Run a mode to its end, and return the directory of the run, if it trained one here.

    An interrupt makes the child save and stop, and is raised again once it has. With `quiet`,
    standard output is dropped.
    """
    job = Job(mode, words.words, {path: _packed(path, c) for path, c in words.code.items()}, data)
    with tempfile.TemporaryFile("w+") as replies:
        status, interrupt = _run(job, replies, quiet)
        replies.seek(0)
        reply = {name: value for line in replies for name, value in json.loads(line).items()}
    run_dir: str | None = reply.get("run_dir")
    if interrupt:
        if run_dir and "ended" in reply:
            interrupt.add_note(f"The run is stopped. To resume it, give run_dir={run_dir!r}.")
        raise interrupt
    if "problems" in reply:
        raise InputError(*(Problem(*problem) for problem in reply["problems"]))
    if "ended" not in reply:
        ending = f"by {signal.Signals(-status).name}" if status < 0 else f"with status {status}"
        raise RunError(reply.get("error") or f"The process for mode={mode} ended {ending}.")
    return run_dir


def _packed(path: str, code: object) -> bytes:
    try:
        packed: bytes = cloudpickle.dumps(code)
    except Exception as error:
        reason = "It cannot be sent to the process that trains, for a value that it refers to."
        raise refuse(path, f"{reason} {describe(error)}") from None
    return packed


def _run(job: Job, replies: IO[str], quiet: bool) -> tuple[int, KeyboardInterrupt | None]:
    descriptor, interrupt = replies.fileno(), None
    # In a session of its own, it gets each interrupt once, and only from here.
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "trainer.api.child", str(os.getpid()), str(descriptor)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL if quiet else _outlet(sys.stdout),
        stderr=_outlet(sys.stderr),
        pass_fds=[descriptor],
        start_new_session=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(str(at) or "." for at in sys.path)},
    ) as process:
        assert process.stdin
        try:
            with suppress(BrokenPipeError), process.stdin:
                pickle.dump(job, process.stdin, pickle.HIGHEST_PROTOCOL)
            relay = _Relay(process)
            while True:
                try:
                    relay.until_the_end()
                    break
                except KeyboardInterrupt as error:
                    interrupt = interrupt or error
                    process.send_signal(signal.SIGINT)
        except BaseException:  # such as the exit of a signal handler of the caller's
            process.terminate()
            raise
    return process.returncode, interrupt and interrupt.with_traceback(None)


def _outlet(stream: TextIO | None) -> int:
    """A terminal is handed over, for the live bar. Anything else, such as a cell, is relayed."""
    with suppress(AttributeError, OSError, ValueError):
        is_original = any(stream is each for each in (sys.__stdout__, sys.__stderr__))
        if stream and is_original and stream.isatty():
            stream.flush()
            return stream.fileno()
    return subprocess.PIPE


class _Relay:
    """Copies a child's output to this process's streams."""

    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process, self._selector = process, selectors.PollSelector()
        decoder = codecs.getincrementaldecoder(sys.getfilesystemencoding())
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if pipe:
                self._selector.register(pipe, selectors.EVENT_READ, (stream, decoder("replace")))

    def until_the_end(self) -> None:
        # A process that the user's code has started may hold the pipes for good.
        while self._process.poll() is None:
            self._copy(_POLL_SECONDS)
        while self._copy(0):
            pass

    def _copy(self, seconds: float) -> bool:
        ready = self._selector.select(seconds)
        for key, _ in ready:
            stream, decoder = key.data
            if not (content := os.read(key.fd, 2**16)):
                self._selector.unregister(key.fileobj)
            with suppress(AttributeError, OSError, ValueError):  # no reason to lose a run
                stream.write(decoder.decode(content))
                stream.flush()
        return bool(ready)
