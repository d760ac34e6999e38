"""The worker processes of this machine.

A worker is a fork of this process, so it starts in milliseconds with torch imported and the data
prepared, and shares that memory with the others.
"""

import contextlib
import ctypes
import faulthandler
import itertools
import os
import signal
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NoReturn, Protocol

import psutil

from trainer.builder.plan import Plan
from trainer.errors import EXIT_FAILED
from trainer.process.channel import Channel, Message
from trainer.process.signals import STOP_SIGNALS
from trainer.rundir.lock import held_descriptors
from trainer.supervisor.event_loop import EventLoop
from trainer.worker.entry import run_worker
from trainer.worker.link import HEARTBEAT_SECONDS

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_DUMP_SIGNAL = signal.SIGUSR2
_DUMP_SECONDS = 0.5
_SEND_SECONDS = 10

Inbox = Callable[[int, Message], None]
"""Takes a worker's id and a message from it, or about it: `started`, `running`, `exited`."""


class Host(Protocol):
    name: str

    def start(self, worker: int) -> None: ...

    def send(self, worker: int, type: str, /, **fields: Any) -> None: ...

    def end(self, worker: int, with_stack: bool) -> None:
        """Kill the worker; `exited` follows."""


@dataclass
class _Process:
    pid: int
    slot: int
    channel: Channel
    stack: IO[bytes]
    heard_at: float
    kill_at: float | None = None


class LocalHost:
    def __init__(self, plan: Plan, reactor: EventLoop, inbox: Inbox, address: str) -> None:
        self.name = socket.gethostname()
        self._plan = plan
        self._reactor = reactor
        self._inbox = inbox
        self._address = address
        self._processes: dict[int, _Process] = {}
        self._strangers = set(psutil.Process().children(recursive=True))
        # A dead worker's compiler or writer becomes our child, so that it can be ended too.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)

    def start(self, worker: int) -> None:
        taken = {process.slot for process in self._processes.values()}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        try:
            pid, ours, stack = self._fork(slot)
        except OSError as error:
            reason = f"could not be started: {error.strerror}"
            self._inbox(worker, {"type": "exited", "status": 1, "stack": "", "reason": reason})
            return
        ours.settimeout(_SEND_SECONDS)
        process = _Process(pid, slot, Channel(ours), stack, time.monotonic())
        self._processes[worker] = process

        def on_message(message: Message) -> None:
            process.heard_at = time.monotonic()
            self._inbox(worker, message)

        self._reactor.listen(process.channel, on_message, lambda: self._bury(worker))
        self._inbox(worker, {"type": "started", "pid": pid})

    def send(self, worker: int, type: str, /, **fields: Any) -> None:
        if process := self._processes.get(worker):
            process.channel.send(type, **fields)

    def end(self, worker: int, with_stack: bool) -> None:
        if process := self._processes.get(worker):
            # The dump signal ends it too, once it has written its stack.
            for number in (_DUMP_SIGNAL, signal.SIGCONT) if with_stack else (signal.SIGKILL,):
                os.kill(process.pid, number)
            process.kill_at = time.monotonic() + _DUMP_SECONDS

    def tick(self) -> None:
        self._reap_orphan()
        now = time.monotonic()
        for worker, process in list(self._processes.items()):
            if process.kill_at is not None and now > process.kill_at:
                os.kill(process.pid, signal.SIGKILL)
            elif now - process.heard_at > 2 * HEARTBEAT_SECONDS:
                # Native code can keep a healthy worker's heartbeat from running.
                process.heard_at = now
                if psutil.Process(process.pid).status() != psutil.STATUS_STOPPED:
                    self._inbox(worker, {"type": "running"})

    def close(self) -> None:
        """End every worker, and all that they started."""
        for process in self._processes.values():
            self._reactor.drop(process.channel)
            process.stack.close()
        self._processes.clear()
        while offspring := set(psutil.Process().children(recursive=True)) - self._strangers:
            for descendant in offspring:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            for descendant in offspring:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(descendant.pid, 0)

    def _fork(self, slot: int) -> tuple[int, socket.socket, IO[bytes]]:
        parent = os.getpid()
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            stack = on_failure.enter_context(tempfile.TemporaryFile())
            if (pid := os.fork()) == 0:
                self._become_worker(parent, theirs, stack, slot)
            on_failure.pop_all()
        return pid, ours, stack

    def _reap_orphan(self) -> None:
        """What a dead worker had started would stay a zombie until the run ends."""
        if sys.platform != "linux":
            return
        known = {p.pid for p in self._processes.values()} | {p.pid for p in self._strangers}
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended and ended.si_pid not in known:
                os.waitpid(ended.si_pid, 0)

    def _bury(self, worker: int) -> None:
        process = self._processes.pop(worker)
        os.kill(process.pid, signal.SIGKILL)  # a broken channel does not prove it dead
        status = os.waitstatus_to_exitcode(os.waitpid(process.pid, 0)[1])
        with process.stack as stack:
            stack.seek(0)
            text = stack.read().decode(errors="replace")
        self._inbox(worker, {"type": "exited", "status": status, "stack": text})

    def _become_worker(
        self, parent: int, connection: socket.socket, stack: IO[bytes], slot: int
    ) -> NoReturn:
        try:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() == parent:
                # A terminal signals the whole process group; the supervisor passes it on in order.
                for number in STOP_SIGNALS:
                    signal.signal(number, signal.SIG_IGN)
                _disown_descriptors(
                    keep={0, 1, 2, connection.fileno(), stack.fileno(), *held_descriptors()}
                )
                if self._plan.ranks > 1 and "TORCH_CPP_LOG_LEVEL" not in os.environ:
                    _divert_native_errors(to=stack)
                faulthandler.enable(stack)
                faulthandler.register(_DUMP_SIGNAL, stack, chain=True)
                run_worker(self._plan, Channel(connection), slot, self._address)
        except BaseException:
            os.write(stack.fileno(), traceback.format_exc().encode())
        finally:
            os._exit(EXIT_FAILED)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def _divert_native_errors(to: IO[bytes]) -> None:
    """Gloo prints a failed connect as well as raising it, even minutes after the recovery.

    Python's own errors and warnings still show; the rest is logged if this worker dies.
    """
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(to.fileno(), 2)


def _disown_descriptors(keep: set[int]) -> None:
    """Let go of the lock, the logs and the other channels.

    Their numbers stay taken, as the objects that hold them live on in the fork.
    """
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - keep - {null}:
        os.dup2(null, descriptor, inheritable=False)
