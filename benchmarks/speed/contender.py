"""A command that trains until it is killed, seen from outside: paused, resumed and timed."""

import contextlib
import json
import os
import pty
import select
import subprocess
import termios
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]
_SETTLING_SECONDS = 0.1
_POLLING_SECONDS = 0.02
_PATIENCE_SECONDS = 900
_TAIL_BYTES = 4096


class BenchmarkError(Exception):
    """The figures would not mean what they claim."""


@dataclass
class Contender:
    """Its progress is read from `metrics.jsonl` in `folder`. It prints to a terminal of its own."""

    name: str
    command: list[str]
    folder: Path
    cores: Collection[int]
    environment: Mapping[str, str]
    own_session: bool = True
    speeds: list[float] = field(default_factory=list)
    """Steps per second, in each turn so far."""

    def start(self, cores: Collection[int]) -> None:
        """On as many cores as it will have, since libraries count them once."""
        self.folder.mkdir(parents=True)
        self._screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 100))
        self._output = b""
        self._started_at = time.monotonic()
        self._process = psutil.Popen(
            ["taskset", "--cpu-list", ",".join(map(str, cores)), *self.command],
            cwd=ROOT,
            env={**self.environment, "TERM": "xterm"},
            stdin=subprocess.DEVNULL,
            stdout=terminal,
            stderr=terminal,
            start_new_session=self.own_session,
        )
        os.close(terminal)

    def is_warm(self) -> bool:
        """Whether it has compiled and logged a row."""
        self._wait(_POLLING_SECONDS, since=self._started_at)
        return self._latest()[0] > 0

    def pause(self) -> None:
        # A supervisor stops first and goes on last, so it never sees a worker stand still.
        for member in self._family():
            with contextlib.suppress(psutil.NoSuchProcess):
                member.suspend()

    def _resume(self) -> None:
        for member in reversed(self._family()):
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in member.threads():
                    if len(os.sched_getaffinity(thread.id)) == len(self.cores):
                        os.sched_setaffinity(thread.id, self.cores)
                member.resume()

    def take_turn(self, seconds: float) -> None:
        """Time it from one row to another, once it has refilled the processor's caches."""
        self._resume()
        self._wait(_SETTLING_SECONDS)
        first_step, began = self._row_after(self._latest()[0])
        self._wait(seconds)
        last_step, ended = self._row_after(first_step)
        self.pause()
        self.speeds.append((last_step - first_step) / (ended - began))

    def loss_at(self, step: int) -> float:
        """The mean over the second half of the steps up to `step`. It trains on if need be."""
        if self._latest()[0] < step:
            self._resume()
            self._row_after(step - 1)
            self.pause()
        lines = (self.folder / "metrics.jsonl").read_text().split("\n")[:-1]
        rows = [row for row in map(json.loads, lines) if step // 2 <= row["step"] <= step]
        if (rows[0]["step"], rows[-1]["step"]) != (step // 2, step):
            raise BenchmarkError(f"{self.name} logged no row at step {step // 2} or {step}.")
        total = sum((b["step"] - a["step"]) * b["train/loss"] for a, b in pairwise(rows))
        return total / (step - step // 2)

    def kill(self) -> None:
        if hasattr(self, "_process"):
            with contextlib.suppress(psutil.NoSuchProcess):
                for member in self._family():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        member.kill()
            self._process.wait()
            os.close(self._screen)

    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def _row_after(self, step: int) -> tuple[int, float]:
        began = time.monotonic()
        while (latest := self._latest())[0] <= step:
            self._wait(_POLLING_SECONDS, since=began)
        return latest

    def _latest(self) -> tuple[int, float]:
        """The last row's step and time. The file's own stamp spares us looking often."""
        path = self.folder / "metrics.jsonl"
        while path.exists():
            with path.open("rb") as file:
                stamp = os.fstat(file.fileno())
                file.seek(max(0, stamp.st_size - _TAIL_BYTES))
                lines = file.read().split(b"\n")[:-1]
                if file.tell() == stamp.st_size:
                    return json.loads(lines[-1])["step"] if lines else 0, stamp.st_mtime
        return 0, 0.0

    def _wait(self, seconds: float, since: float | None = None) -> None:
        """Meanwhile read what it prints, so that it never blocks."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            if select.select([self._screen], [], [], left)[0]:
                try:
                    self._output = (self._output + os.read(self._screen, 2**16))[-_TAIL_BYTES:]
                except OSError:  # how a terminal says that its last writer has ended
                    raise self._failure("ended") from None
        if since and end - since > _PATIENCE_SECONDS:
            raise self._failure(f"logged nothing for {_PATIENCE_SECONDS} s")

    def _failure(self, what: str) -> BenchmarkError:
        return BenchmarkError(f"{self.name} {what}:\n{self._output.decode(errors='replace')}")
