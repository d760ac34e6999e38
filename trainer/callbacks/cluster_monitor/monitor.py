"""The supervisor's side of the cluster monitor."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from trainer.callbacks.cluster_monitor.perf_logs import PerfLogs
from trainer.callbacks.cluster_monitor.probe import TOPIC
from trainer.callbacks.cluster_monitor.stragglers import StragglerDetector, Times
from trainer.callbacks.observer import Observer
from trainer.console.screen import Screen
from trainer.schema.callbacks.monitors import ClusterMonitorSpec
from trainer.state import Lap


class ClusterMonitor(Observer):
    """Adds up each rank's times, and reports a rank that is slower than its peers."""

    def __init__(
        self,
        spec: ClusterMonitorSpec,
        stages: int,
        screen: Screen,
        logs: PerfLogs | None,
        emit: Callable[..., None],
    ) -> None:
        self._spec = spec
        self._stages = stages
        self._screen = screen
        self._logs = logs
        self._emit = emit
        self._hosts: dict[int, str] = {}
        self._totals: defaultdict[int, Times] = defaultdict(Times)
        self._detectors: dict[int, StragglerDetector] = {}
        self._named: set[int] = set()
        self._laps: dict[int, Lap] = {}
        self._sinks: defaultdict[int, dict[int, Times]] = defaultdict(dict)
        """The sinks that some rank has yet to report, by their last step."""

    def on_event(self, event: Mapping[str, Any]) -> None:
        if event["event"] == "worker_started":
            rank = event["rank"]
            self._hosts[rank] = event["host"]
            self._detectors[rank] = StragglerDetector(
                self._spec.threshold, self._spec.patience.amount
            )
            if self._logs:
                self._logs.open(rank, event["pid"])

    def on_start(self, step: int, last_step: int | None) -> None:
        self._laps.clear()
        self._sinks.clear()

    def on_rank_lap(self, rank: int, lap: Lap) -> None:
        self._laps[rank] = lap

    def on_note(self, rank: int, topic: str, fields: Mapping[str, Any]) -> None:
        lap = self._laps.get(rank)
        if topic != TOPIC or lap is None or lap.step != fields["step"]:
            return
        times = self._sinks[lap.step][rank] = Times.of(lap, fields["paused"])
        self._totals[rank] += times
        if self._logs:
            self._logs.add(rank, lap, fields["began"])
        if len(self._sinks[lap.step]) == fields["ranks"]:
            self._compare(lap.step, self._sinks.pop(lap.step))

    def on_tick(self) -> None:
        if self._logs:
            self._logs.tick()

    def additions(self) -> dict[str, Any]:
        ranks = [
            {
                "rank": rank,
                "host": self._hosts[rank],
                "steps": times.steps,
                "compute_seconds": times.compute,
                "wait_seconds": times.wait,
                "data_seconds": times.data,
                "paused_seconds": min(times.paused, times.wait),
                "straggling": self._detectors[rank].straggling,
            }
            for rank, times in sorted(self._totals.items())
        ]
        return {"cluster": {"ranks": ranks, "stragglers": sorted(self._named)}}

    def close(self) -> None:
        if self._logs:
            self._logs.flush()
        for rank, times in sorted(self._totals.items()):
            mark = "  (named a straggler)" if rank in self._named else ""
            self._screen.say(f"rank {rank} on {self._hosts[rank]}  {_per_step(times)}{mark}")

    def _compare(self, step: int, sink: dict[int, Times]) -> None:
        # Stages differ by design, so a rank is held against its own stage, if it has company.
        size = len(sink) // self._stages if len(sink) > self._stages else len(sink)
        for first in range(0, len(sink), size) if size > 1 else ():
            own = {rank: sink[rank].own for rank in range(first, first + size)}
            below, above = sorted(own.values())[size // 2 - 1 : size // 2 + 1]
            for rank, seconds in own.items():
                # The median of the others.
                if self._detectors[rank].update(sink[rank], below if seconds > below else above):
                    self._report_straggler(rank, step)

    def _report_straggler(self, rank: int, step: int) -> None:
        self._named.add(rank)
        detector, host = self._detectors[rank], self._hosts[rank]
        times = detector.own
        own, usual = times.own / times.steps, detector.usual / times.steps
        self._emit(
            "straggler",
            rank=rank,
            host=host,
            step=step,
            own_seconds=own,
            peer_seconds=usual,
            message=f"Rank {rank} on {host} is a straggler: it takes {1000 * own:.2f} ms a step "
            f"where its peers take {1000 * usual:.2f} ms ({_per_step(times)}).",
        )


def _per_step(times: Times) -> str:
    def shown(seconds: float) -> str:
        return f"{1000 * seconds / times.steps:.2f} ms"

    paused = f", {shown(min(times.paused, times.wait))} of it paused" if times.paused else ""
    busy = f"compute {shown(times.compute)}  data {shown(times.data)}"
    return f"{busy}  wait {shown(times.wait)}{paused}"
