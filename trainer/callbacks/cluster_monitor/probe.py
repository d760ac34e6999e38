"""A worker's side of the cluster monitor."""

import threading
import time
from collections.abc import Callable
from functools import cache

from trainer.engine.callback import Boundary, Callback
from trainer.process.heartbeat import Heartbeat

TOPIC = "cluster_monitor"

_NAP_SECONDS = 0.01
_LEAST_PAUSE_SECONDS = 0.02


class Probe(Callback):
    """Reports when each sink began, and for how long the worker was kept from running."""

    name = "cluster_monitor"

    def __init__(self, ranks: int, heartbeat: Heartbeat, post: Callable[..., None]) -> None:
        self._ranks = ranks
        self._post = post
        self._pauses = _pauses_of(heartbeat) if ranks > 1 else None
        self._told = self._paused()
        self._began: float | None = None

    def before_sink(self, step: int) -> None:
        self._began = time.time()

    def after_sink(self, boundary: Boundary) -> None:
        earlier, self._told = self._told, self._paused()
        if self._began is not None:
            paused = self._told - earlier
            self._post(
                TOPIC, step=boundary.step, began=self._began, paused=paused, ranks=self._ranks
            )

    def _paused(self) -> float:
        return self._pauses.seconds if self._pauses else 0.0


class _Pauses:
    """Measures the part of a worker's waiting in which it was not allowed to run at all.

    A rank that is stopped or throttled inside a collective seems to wait like its peers, though
    they wait for it. A thread that only sleeps tells the two apart, by waking late.
    """

    def __init__(self, heartbeat: Heartbeat) -> None:
        self.seconds = 0.0
        self._heartbeat = heartbeat
        threading.Thread(target=self._watch, name="pauses", daemon=True).start()

    def _watch(self) -> None:
        heartbeat, woke = self._heartbeat, time.perf_counter()
        while True:
            slept, waited, was_waiting = woke, heartbeat.waited, heartbeat.waiting
            time.sleep(_NAP_SECONDS)
            woke = time.perf_counter()
            late = woke - slept - _NAP_SECONDS
            # The wait may have ended first, once the process could run again.
            in_a_wait = (was_waiting and heartbeat.waiting) or heartbeat.waited - waited >= late
            if late >= _LEAST_PAUSE_SECONDS and in_a_wait:
                self.seconds += late


_pauses_of = cache(_Pauses)
"""One thread for a worker, however many groups it joins."""
