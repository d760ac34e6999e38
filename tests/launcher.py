"""Starts, watches, signals and waits for `train` as a real process.

`Command` is the one class that starts it. `train` and `fit` run one to its end, `start` gives a
live one whose output comes through a pipe, and `tests.injection` adds faults.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import pkgutil
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from tests import support
from tests.tiers import leave_unit_tier

TRAIN = [sys.executable, "-P", "-m", "trainer"]
PATIENCE_SECONDS = 300

PACED = ("callbacks.loss_monitor={}", "log_every=1", "checkpoint.every=20")
"""Keeps a `PipedCommand` within about 100 steps of what the test has read, on any machine.

The test reads the loss monitor's lines, and a leash holds the workers that far beyond the last.
"""
_SLACK = 60


def fork_server():
    """Return a multiprocessing context whose processes have imported torch, to save seconds."""
    leave_unit_tier("starts a process")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.warm"])
    return context


class Command:
    """A live `train`, in a session of its own. Leaving its `with` block kills it if it runs."""

    def __init__(
        self,
        *arguments,
        cwd,
        env=None,
        prepare=None,
        program=None,
        log=None,
        stdout=None,
        stderr=None,
    ):
        """Start it, with the variables of `env` added, and call `prepare` in its process first.

        It is forked from the fork server, unless `program` names a command line to execute, such
        as `TRAIN` for a new interpreter. Both streams go to `output`, by way of the file `log` or
        an unnamed one, unless `stdout` and `stderr` give descriptors. Errors follow `stdout`.
        """
        words, env = [*map(str, arguments)], os.environ | (env or {})
        with contextlib.ExitStack() as files:
            if log:
                self._log = files.enter_context(log.open("a+b"))
            else:
                self._log = files.enter_context(tempfile.TemporaryFile())
            stdout = self._log.fileno() if stdout is None else stdout
            stderr = stdout if stderr is None else stderr
            if program:
                self._process = subprocess.Popen(
                    [*program, *words],
                    cwd=cwd,
                    env=env,
                    stdout=stdout,
                    stderr=stderr,
                    preexec_fn=prepare,
                    start_new_session=True,
                )
            else:
                self._process = _Forked(words, cwd, env, stdout, stderr, prepare)
            self._files = files.pop_all()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._last_output = self.output
        self._files.close()

    @property
    def output(self):
        """All that it has printed so far."""
        return self._last_output if self._log.closed else _text_of(self._log)

    def poll(self):
        """Return its exit status, or None while it runs."""
        return self._process.poll()

    def wait(self, timeout=PATIENCE_SECONDS):
        """Return its exit status, or None if it still runs after `timeout` seconds."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        return self.poll()

    def ends_with(self, status):
        """Wait for this exit status, and return the output, which must hold no traceback."""
        assert self.wait() == status, self.output[-5000:]
        # torchrun logs one of its own when its first host leaves the exit barrier first.
        ours = [line for line in self.output.splitlines() if "distributed/elastic/" not in line]
        assert not any("Traceback" in line for line in ours), self.output[-5000:]
        return self.output

    def until(self, condition):
        """Return the value of `condition()` once it is true. Fails if the command ends first."""

        def holds():
            alive, value = self.poll() is None, condition()
            assert value or alive, f"the command has ended\n{self.output}"
            return value

        return support.wait_for(holds, PATIENCE_SECONDS)

    def send_signal(self, number):
        """Signal the command alone."""
        os.kill(self.pid, number)

    def signal_group(self, number):
        """Signal the command and its workers at once, as a terminal or a scheduler does."""
        os.killpg(self.pid, number)

    def kill(self):
        """Kill the command and its workers at once, as a crash of the host would."""
        if self.poll() is None:
            for send in (self.signal_group, self.send_signal):  # it may have no group yet
                with contextlib.suppress(ProcessLookupError):
                    send(signal.SIGKILL)
            self.wait()

    def processes(self):
        """Return the live processes of its session, wherever their parents are."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found


class PipedCommand(Command):
    """A command whose output the test reads as it comes, from a pipe or a given terminal."""

    def __init__(self, *arguments, cwd, env=None, terminal=None):
        self._reading, writing = terminal or os.pipe()
        self._output = bytearray()
        notes = tempfile.TemporaryDirectory()
        paced = set(PACED) <= set(arguments)
        self._leash = _ShortLeash(Path(notes.name, "leash"), 0 if paced else None)
        prepare = self._leash.attach if paced else None
        with contextlib.ExitStack() as files:
            files.enter_context(notes)
            files.callback(os.close, self._reading)
            try:
                super().__init__(*arguments, cwd=cwd, env=env, prepare=prepare, stdout=writing)
            finally:
                os.close(writing)
            self._files.push(files.pop_all())

    @property
    def output(self):
        return self._output.decode(errors="replace")

    def reach(self, step):
        """Read up to the loss monitor's line of `step`."""
        self._leash.allow(step + _SLACK)
        line = re.compile(rf"step {step:,}  train/loss".encode())
        while not line.search(self._output[-200:]):
            assert self._read(64), f"it ended before step {step}\n{self.output}"

    def hang_up(self):
        """Stop reading for good, as `train | head` does."""
        with Path(os.devnull).open() as nothing:
            os.dup2(nothing.fileno(), self._reading)

    def finish(self, status=0):
        """Read to the end, check the exit status, and return the output.

        A run that is expected to stop stays on its leash, so that it cannot finish first.
        """
        if status == 0:
            self._leash.allow(None)
        while self._read(2**16):
            pass
        return self.ends_with(status)

    def _read(self, size):
        assert select.select([self._reading], [], [], PATIENCE_SECONDS)[0], "timed out"
        with contextlib.suppress(OSError):  # how a terminal says that it has ended
            self._output += (chunk := os.read(self._reading, size))
            return bool(chunk)
        return False


def train(*arguments, cwd, status=0, env=None, prepare=None, program=None):
    """Run a command to its end, check its exit status, and return its two streams apart.

    With `env` it starts in a new interpreter, as some variables are read only then.
    """
    options = {"cwd": cwd, "env": env, "prepare": prepare}
    program = program or (None if env is None else TRAIN)
    with tempfile.TemporaryFile() as errors:
        with Command(*arguments, program=program, stderr=errors.fileno(), **options) as command:
            found = command.wait()
        done = subprocess.CompletedProcess(arguments, found, command.output, _text_of(errors))
    assert found == status, f"exit {found}\n{done.stdout}\n{done.stderr}"
    if status == 2:
        assert "Traceback" not in done.stderr, done.stderr
    return done


def start(run_dir, *arguments, **options):
    """Start a run in `run_dir`, with its parent as the working directory."""
    return PipedCommand(*arguments, f"run_dir={run_dir}", cwd=run_dir.parent, **options)


def fit(run_dir, *arguments, status=0, **options):
    """Train in `run_dir` to the end, check the exit status, and return all that was printed."""
    with start(run_dir, *arguments, **options) as command:
        return command.finish(status)


def interrupt(run_dir, *arguments, at, by=signal.SIGTERM, whole_group=False):
    """Signal a run soon after step `at`, and return the step of its newest checkpoint."""
    with start(run_dir, *arguments, *PACED) as command:
        command.reach(at)
        (command.signal_group if whole_group else command.send_signal)(by)
        command.finish(-by if by == signal.SIGKILL else 128 + by)
    return max(support.saved_steps(run_dir))


class Leash:
    """Keeps a run from outrunning its test, by holding the workers near a step.

    The step is the size of a file, which every process can read without a lock.
    """

    def __init__(self, path, step=None):
        self._path = path
        self.allow(step)

    def allow(self, step):
        """Let the run go on to `step`, or with None to its end."""
        with self._path.open("ab") as file:
            file.truncate(2**24 if step is None else step)

    def attach(self):
        """To be called in the command's process."""
        precede("trainer.engine.sink:Sink.run", self._hold)

    def _hold(self, sink, steps, skipped, wants_to_end):
        # A group's first sink has one step, and is let through so that a recovery can end.
        while len(steps) > 1 and steps.start > self._path.stat().st_size and not wants_to_end():
            sink._heartbeat.ticks += 1
            time.sleep(0.005)


class _ShortLeash(Leash):
    """Holds every sink, also one of a single step."""

    def attach(self):
        precede("trainer.engine.loop:Loop._train", self._hold)

    def _hold(self, loop):
        while loop.progress.step > self._path.stat().st_size and not loop.alarms.any_due():
            loop.heartbeat.ticks += 1
            time.sleep(0.005)


def precede(function, first):
    """Have `first` called with the same arguments before each call of `module:name`."""
    module, _, path = function.partition(":")
    owner_path, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner_path}")
    original = getattr(owner, name)

    @functools.wraps(original)
    def preceded(*arguments, **options):
        first(*arguments, **options)
        return original(*arguments, **options)

    setattr(owner, name, preceded)


def enter_network_namespace(name):
    with Path("/run/netns", name).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _text_of(file):
    """Read all of a file without moving the position that its writers share."""
    content = os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
    return re.sub(r"\r\n?", "\n", content.decode(errors="replace"))


class _Forked:
    """`train` in a child of the fork server. It answers like a `subprocess.Popen`."""

    def __init__(self, words, cwd, env, stdout, stderr, prepare):
        context = fork_server()
        with Connection(os.dup(stdout)) as out, Connection(os.dup(stderr)) as err:
            details = words, cwd, env, (out, err), prepare
            self._process = context.Process(target=_be_train, args=details)
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout):
        self._process.join(timeout)


def _be_train(arguments, cwd, environment, outputs, prepare):
    from trainer.cli.main import main

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    if hub := sys.modules.get("huggingface_hub.constants"):  # it has read the server's variables
        hub.HF_HUB_OFFLINE = "HF_HUB_OFFLINE" in environment
    for descriptor, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), descriptor)
        output.close()
    # The inherited objects remember what kind of file they began with.
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    if prepare:
        prepare()
    sys.argv = ["train", *arguments]
    main()
