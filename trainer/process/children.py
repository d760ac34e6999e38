"""The two ways to start a child process: `ForkedProcess` and `HelperProcess`.

The kernel kills either kind when the *thread* that started it ends, in whatever way. So start them
from the main thread, or from one that outlives them. By default neither acts on a stop signal: a
terminal or a scheduler signals the whole process group, and the parent decides what follows.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.errors import EXIT_FAILED, InputError, Problem, RunError
from trainer.process.signals import STOP_SIGNALS
from trainer.rundir.lock import held_descriptors

_Emit = Callable[..., None]

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class ForkedProcess:
    """Runs a function in a fork of this process, which starts at once and shares its memory.

    A fork has only the calling thread. So fork before starting any thread whose locks the function
    needs, before torch has computed on several threads, and before CUDA is initialized.
    """

    def __init__(
        self,
        work: Callable[[], int],
        *,
        keep: Collection[int] | None = None,
        stoppable: bool = False,
    ) -> None:
        """`work` returns the exit status. If it raises, the fork prints why and exits with 1.

        With `keep`, the fork has only those file descriptors, the standard streams and the run
        directory. With `stoppable`, stop signals have their default effect on it.
        """
        self._status: int | None = None
        parent = os.getpid()
        for stream in (sys.stdout, sys.stderr):
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()  # or both processes would write what is buffered
        with _stop_signals_blocked() as mask:
            self.pid = os.fork()
            if self.pid:
                return
            status = EXIT_FAILED
            try:
                if _die_with(parent):
                    _reset_stop_signals(stoppable, mask)
                    if keep is not None:
                        _release_descriptors(keep)
                    status = work()
            except BaseException:
                traceback.print_exc()
            finally:
                # Never back into the parent's code, even if `work` returned no number.
                os._exit(status if isinstance(status, int) else EXIT_FAILED)

    def poll(self) -> int | None:
        """Return the exit status, or minus the signal that ended it. None while it runs."""
        if self._status is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if ended else None
        return self._status

    def wait(self) -> int:
        """Wait for it to end, and return what `poll` would."""
        if self._status is None:
            self._status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self._status

    def watch(self) -> None:
        """Block until it ends, without collecting its status. Safe to call from another thread."""
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)

    def send_signal(self, number: int) -> None:
        """Signal it, unless its status was collected: its id may then be another process's."""
        if self._status is None:
            os.kill(self.pid, number)

    def kill(self) -> int:
        """Kill it if it still runs, and return its status."""
        self.send_signal(signal.SIGKILL)
        return self.wait()


class HelperProcess:
    """Runs a module in a new interpreter, and sends it requests as lines of JSON.

    The module calls `serve`. It has none of its parent's threads, sockets, locks or memory, so it
    can be started at any time. It inherits only `descriptors` and the run directory.
    """

    def __init__(self, module: str, descriptors: Sequence[int] = ()) -> None:
        with _stop_signals_blocked():  # the child inherits the mask, and keeps it
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[*descriptors, *held_descriptors()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )

    def ask(self, request: dict[str, Any], emit: _Emit) -> Any:
        """Send a request and return the answer. Events go to `emit`, and errors are raised here."""
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
            self.process.stdin.flush()
        while (line := self.process.stdout.readline()).endswith(b"\n"):
            match json.loads(line):
                case {"event": event, "fields": fields}:
                    emit(event, **fields)
                case {"problems": problems}:
                    raise InputError(*(Problem(*problem) for problem in problems))
                case {"error": message}:
                    raise RunError(message)
                case {"answer": answer}:
                    return answer
        raise RunError(f"process {self.process.pid} ended with status {self.process.wait()}")

    @property
    def alive(self) -> bool:
        return self.process.poll() is None

    def close(self) -> None:
        """Kill it, and close its pipes."""
        with suppress(BrokenPipeError), self.process:
            self.process.kill()


def serve(answer: Callable[[dict[str, Any], _Emit], Any]) -> None:
    """Answer the parent's requests until it ends. This is a `HelperProcess`'s main function."""
    if not _die_with(int(sys.argv[1])):
        return
    # Whatever a library prints must not be taken for a reply.
    replies, sys.stdout = sys.stdout, sys.stderr

    def send(**message: Any) -> None:
        print(json.dumps(message), file=replies, flush=True)

    def emit(event: str, /, **fields: Any) -> None:
        send(event=event, fields=fields)

    for line in sys.stdin:
        try:
            send(answer=answer(json.loads(line), emit))
        except InputError as error:
            send(problems=[(problem.subject, problem.reason) for problem in error.problems])
        except (OSError, RunError) as error:
            send(error=str(error))


def adopt_orphans() -> None:
    """Make this process the parent of any descendant whose own parent dies."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def stop_with(parent: int) -> bool:
    """Have the kernel ask this process to stop when `parent` ends. False if it already has."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    return os.getppid() == parent


def _die_with(parent: int) -> bool:
    """Have the kernel kill this process when `parent` ends. False if it already has."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    return os.getppid() == parent


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


@contextmanager
def _stop_signals_blocked() -> Iterator[Iterable[int]]:
    """Hold stop signals back, so that none reaches a child that has its parent's handlers."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield mask
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _reset_stop_signals(stoppable: bool, mask: Iterable[int]) -> None:
    for number in STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.SIG_DFL if stoppable else signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _release_descriptors(keep: Collection[int]) -> None:
    """Let go of the parent's locks, files and sockets, by pointing them at the null device.

    Their numbers must stay taken, as the objects that hold them live on in the fork.
    """
    null = os.open(os.devnull, os.O_RDWR)
    kept = {0, 1, 2, null, *keep, *held_descriptors()}
    with suppress(AttributeError, OSError, ValueError):
        kept.add(sys.stderr.fileno())  # a worker's is not number 2
    for descriptor in {int(entry.name) for entry in Path("/dev/fd").iterdir()} - kept:
        os.dup2(null, descriptor, inheritable=False)
