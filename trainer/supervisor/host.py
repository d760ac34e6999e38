"""The worker processes of this machine.

A worker is a fork of this process, so it starts in milliseconds with torch imported and the data
prepared, and shares that memory with the others.
"""

import contextlib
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
from typing import IO, Any, Protocol

import psutil

from trainer.builder.plan import Plan
from trainer.errors import EXIT_FAILED
from trainer.process.channel import Channel, Message
from trainer.process.children import ForkedProcess, adopt_orphans
from trainer.supervisor.event_loop import EventLoop
from trainer.worker.entry import run_worker
from trainer.worker.link import HEARTBEAT_SECONDS

_DUMP_SIGNAL = signal.SIGUSR2
_DUMP_SECONDS = 0.5
_SEND_SECONDS = 10

Inbox = Callable[[int, Message], None]
"""Takes a worker's id and a message from it, or about it: `started`, `running`, `exited`."""


class Host(Protocol):
    """A machine on which the supervisor can start, reach and kill workers."""

    name: str

    def start(self, worker: int) -> None: ...

    def send(self, worker: int, type: str, /, **fields: Any) -> None: ...

    def end(self, worker: int, with_stack: bool) -> None:
        """Kill the worker; `exited` follows."""


@dataclass
class _Process:
    """A live worker's process, its connection, and the file that takes its stack dump."""

    child: ForkedProcess
    slot: int
    channel: Channel
    stack: IO[bytes]
    heard_at: float
    kill_at: float | None = None


class LocalHost:
    """Forks workers on this machine, and passes their messages and exits to `inbox`."""

    def __init__(self, plan: Plan, event_loop: EventLoop, inbox: Inbox, address: str) -> None:
        self.name = socket.gethostname()
        self._plan = plan
        self._event_loop = event_loop
        self._inbox = inbox
        self._address = address
        self._processes: dict[int, _Process] = {}
        self._earlier_children = set(psutil.Process().children(recursive=True))
        # A dead worker's compiler or writer becomes our child, so that it can be ended too.
        adopt_orphans()

    def start(self, worker: int) -> None:
        taken = {process.slot for process in self._processes.values()}
        slot = next(slot for slot in itertools.count() if slot not in taken)
        try:
            child, ours, stack = self._fork(slot)
        except OSError as error:
            reason = f"could not be started: {error.strerror}"
            self._inbox(worker, {"type": "exited", "status": 1, "stack": "", "reason": reason})
            return
        ours.settimeout(_SEND_SECONDS)
        process = _Process(child, slot, Channel(ours), stack, time.monotonic())
        self._processes[worker] = process

        def on_message(message: Message) -> None:
            process.heard_at = time.monotonic()
            self._inbox(worker, message)

        self._event_loop.listen(process.channel, on_message, lambda: self._collect_exit(worker))
        self._inbox(worker, {"type": "started", "pid": child.pid})

    def send(self, worker: int, type: str, /, **fields: Any) -> None:
        if process := self._processes.get(worker):
            process.channel.send(type, **fields)

    def end(self, worker: int, with_stack: bool) -> None:
        if process := self._processes.get(worker):
            # The dump signal ends it too, once it has written its stack.
            for number in (_DUMP_SIGNAL, signal.SIGCONT) if with_stack else (signal.SIGKILL,):
                process.child.send_signal(number)
            process.kill_at = time.monotonic() + _DUMP_SECONDS

    def tick(self) -> None:
        """Reap orphans, finish off workers that outlive their stack dump, and check silent ones."""
        self._reap_orphan()
        now = time.monotonic()
        for worker, process in list(self._processes.items()):
            if process.kill_at is not None and now > process.kill_at:
                process.child.send_signal(signal.SIGKILL)
            elif now - process.heard_at > 2 * HEARTBEAT_SECONDS:
                # Native code can keep a healthy worker's heartbeat from running.
                process.heard_at = now
                if psutil.Process(process.child.pid).status() != psutil.STATUS_STOPPED:
                    self._inbox(worker, {"type": "running"})

    def close(self) -> None:
        """End every worker, and all that they started."""
        for process in self._processes.values():
            self._event_loop.drop(process.channel)
            process.stack.close()
        self._processes.clear()
        while (
            descendants := set(psutil.Process().children(recursive=True)) - self._earlier_children
        ):
            for descendant in descendants:
                with contextlib.suppress(psutil.Error):
                    descendant.kill()
            for descendant in descendants:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(descendant.pid, 0)

    def _fork(self, slot: int) -> tuple[ForkedProcess, socket.socket, IO[bytes]]:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(ours)
            stack = on_failure.enter_context(tempfile.TemporaryFile())
            child = ForkedProcess(
                lambda: self._run_worker(theirs, stack, slot),
                keep=[theirs.fileno(), stack.fileno()],
            )
            on_failure.pop_all()
        return child, ours, stack

    def _reap_orphan(self) -> None:
        """Collect an ended child of a dead worker, which would otherwise stay a zombie."""
        known = {p.child.pid for p in self._processes.values()} | {
            p.pid for p in self._earlier_children
        }
        with contextlib.suppress(ChildProcessError):
            ended = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended and ended.si_pid not in known:
                os.waitpid(ended.si_pid, 0)

    def _collect_exit(self, worker: int) -> None:
        process = self._processes.pop(worker)
        status = process.child.kill()  # a broken channel does not prove it dead
        with process.stack as stack:
            stack.seek(0)
            text = stack.read().decode(errors="replace")
        self._inbox(worker, {"type": "exited", "status": status, "stack": text})

    def _run_worker(self, connection: socket.socket, stack: IO[bytes], slot: int) -> int:
        """Run in the fork. A crash is written to `stack`, which the supervisor then logs."""
        try:
            if self._plan.ranks > 1 and "TORCH_CPP_LOG_LEVEL" not in os.environ:
                _divert_native_errors(to=stack)
            faulthandler.enable(stack)
            faulthandler.register(_DUMP_SIGNAL, stack, chain=True)
            run_worker(self._plan, Channel(connection), slot, self._address)
        except BaseException:
            os.write(stack.fileno(), traceback.format_exc().encode())
        return EXIT_FAILED


def _divert_native_errors(to: IO[bytes]) -> None:
    """Send native code's standard error to a file, which is logged if this worker dies.

    Gloo prints a failed connect as well as raising it, even minutes after the recovery. Python's
    own errors and warnings still show.
    """
    sys.stderr = os.fdopen(os.dup(2), "w", buffering=1, errors="backslashreplace")
    os.dup2(to.fileno(), 2)
