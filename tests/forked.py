"""`train` as a real process, forked from a server that has imported torch, to save seconds."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.warm"])


class Forked:
    """It leads a session of its own, and answers like a `subprocess.Popen`."""

    def __init__(self, arguments, *, cwd, stdout, stderr=None, env=None, prepare=None):
        """The outputs are descriptors. `prepare` is called in the new process, first."""
        environment = dict(os.environ if env is None else env)
        with Connection(os.dup(stdout)) as out, Connection(os.dup(stderr or stdout)) as err:
            details = [*map(str, arguments)], cwd, environment, (out, err), prepare
            self._process = CONTEXT.Process(target=_be_train, args=details)
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)

    def kill_all(self):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):  # it has no group yet
                os.killpg(self.pid, signal.SIGKILL)
            self._process.kill()
            self.wait()


def enter_network_namespace(name):
    with Path("/run/netns", name).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _be_train(arguments, cwd, environment, outputs, prepare):
    from trainer.cli.main import main

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    for descriptor, output in enumerate(outputs, 1):
        os.dup2(output.fileno(), descriptor)
        output.close()
    # The inherited objects remember what kind of file they began with.
    sys.stdout, sys.stderr = (os.fdopen(n, "w", buffering=1, closefd=False) for n in (1, 2))
    if prepare:
        prepare()
    sys.argv = ["train", *arguments]
    main()
