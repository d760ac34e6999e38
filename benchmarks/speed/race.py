"""Contenders take turns, so that a change in the machine's speed strikes all alike."""

import contextlib
import math
import os
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.speed.contender import BenchmarkError, Contender
from benchmarks.workloads import events

LOSS_TOLERANCE = 0.1
"""Sides shuffle differently, which moves the loss by a few percent."""


def race(
    contenders: Sequence[Contender], rounds: int, seconds: float, check_step: int | None
) -> list[dict]:
    """For each its name, its speed in each round, and its loss at `check_step`."""
    with started(contenders):
        take_turns(contenders, rounds, seconds)
        losses = [check_step and contender.loss_at(check_step) for contender in contenders]
    return [
        {"name": contender.name, "speeds": contender.speeds, "loss": loss}
        for contender, loss in zip(contenders, losses, strict=True)
    ]


@contextlib.contextmanager
def started(contenders: Sequence[Contender]) -> Iterator[None]:
    """All are warm and paused inside, and killed afterwards."""
    with contextlib.ExitStack() as stack:
        for contender in contenders:
            stack.callback(contender.kill)
        _warm_up(contenders)
        yield
    for contender in contenders:
        for mishap in ("fault", "compile_failed"):
            if found := events(contender.folder, mishap):
                raise BenchmarkError(f"{contender.name} did not run as it should: {found[0]}")


def take_turns(contenders: Sequence[Contender], rounds: int, seconds: float) -> None:
    for number in range(rounds):
        for contender in reversed(contenders) if number % 2 else contenders:
            contender.take_turn(seconds)


def unlike_losses(entries: Sequence[dict]) -> list[str]:
    """A complaint about each entry whose loss is not near the median."""
    usual = statistics.median(math.inf if math.isnan(e["loss"]) else e["loss"] for e in entries)
    return [
        f"{entry['name']} has a loss of {entry['loss']:.3f}, and the median is {usual:.3f}"
        for entry in entries
        if not abs(entry["loss"] - usual) <= LOSS_TOLERANCE * usual
    ]


def _warm_up(contenders: Sequence[Contender]) -> None:
    """Start and compile, one to a core at a time. Each is left paused."""
    waiting, starting = list(contenders), dict.fromkeys(os.sched_getaffinity(0))
    while waiting or any(starting.values()):
        for core, contender in starting.items():
            if contender and contender.is_warm():
                contender.pause()
                starting[core] = None
            elif not contender and waiting:
                starting[core] = contender = waiting.pop(0)
                contender.start([core] if len(contender.cores) == 1 else contender.cores)
