"""A child process that answers requests, in lines of JSON.

It is a fresh interpreter and not a fork, so it has none of its parent's sockets, locks or memory.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from trainer.errors import InputError, Problem, RunError
from trainer.rundir.lock import held_descriptors

Emit = Callable[..., None]

_PR_SET_PDEATHSIG = 1
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class HelperProcess:
    """Runs `module`, which calls `serve`. It is killed when the *thread* that made it ends."""

    def __init__(self, module: str, descriptors: Sequence[int] = ()) -> None:
        # The mask is inherited: a signal to the whole group is for the parent alone to act on.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[*descriptors, *held_descriptors()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def ask(self, request: dict[str, Any], emit: Emit) -> Any:
        """The child's answer. Its events are passed on and its errors raised here."""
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
        with suppress(BrokenPipeError), self.process:
            self.process.kill()


def serve(answer: Callable[[dict[str, Any], Emit], Any]) -> None:
    """The child's main function."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != int(sys.argv[1]):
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
