"""The supervisor's side of `callbacks.flops`."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from trainer.callbacks.flops.counter import TOPIC
from trainer.callbacks.observer import Observer
from trainer.callbacks.output_folder import OutputFolder
from trainer.console.screen import Screen
from trainer.schema.callbacks.monitors import FlopsSpec
from trainer.state import Lap

_SECONDS_BETWEEN_WRITES = 0.5
_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


@dataclass(frozen=True)
class FlopCounts:
    """The operations of a step, and the peak rate of one device."""

    model: list[float]
    hardware: list[float]
    """Both are for one step, by rank. `hardware` includes recomputation."""
    peak: float
    source: str

    def usage(self, seconds: float, rank: int | None = None) -> dict[str, Any]:
        """Compute the utilization of one rank or of all, if a step takes `seconds`."""
        chosen = slice(None) if rank is None else slice(rank, rank + 1)
        model, hardware = sum(self.model[chosen]), sum(self.hardware[chosen])
        possible = seconds * self.peak * len(self.model[chosen])
        return {
            "model_flops": round(model),
            "hardware_flops": round(hardware),
            "mfu": model / possible,
            "hfu": hardware / possible,
            "step_seconds": seconds,
        }


class _StepTime:
    """The mean time of a step. A group's first sink warms up, and counts only if it is alone."""

    def __init__(self) -> None:
        self._warming = self._seconds = 0.0
        self.steps = 0

    def add(self, lap: Lap, warming: bool) -> None:
        if warming:
            self._warming = lap.seconds / lap.steps
        else:
            self._seconds += lap.seconds
            self.steps += lap.steps

    @property
    def step_seconds(self) -> float:
        return self._seconds / self.steps if self.steps else self._warming


class FlopsMeter(Observer):
    """Prints and writes MFU and HFU, from rank 0's counts and each rank's laps."""

    def __init__(
        self,
        spec: FlopsSpec,
        steps_per_epoch: int,
        screen: Screen,
        files: OutputFolder | None,
        emit: Callable[..., None],
    ) -> None:
        self._spec = spec
        self._every_steps = spec.every.steps(steps_per_epoch)
        self._screen = screen
        self._files = files
        self._emit = emit
        self._counts: FlopCounts | None = None
        self._failed = False
        self._launch, self._recent = _StepTime(), _StepTime()
        self._warm: set[int] = set()
        self._unwritten: dict[int, float] = {}
        self._printed_at = self._written_at = time.monotonic()

    def on_start(self, step: int, last_step: int | None) -> None:
        self._warm.clear()

    def on_note(self, rank: int, topic: str, fields: Mapping[str, Any]) -> None:
        if topic != TOPIC:
            return
        if "failure" in fields:
            if not self._failed:
                reason = fields["failure"]
                message = f"callbacks.flops: The step cannot be counted ({reason})."
                self._emit("callback_failed", callback="flops", reason=reason, message=message)
            self._failed = True
        elif self._counts is None or len(self._counts.model) != len(fields["model"]):
            self._counts = FlopCounts(**fields)
            self._launch, self._recent = _StepTime(), _StepTime()
            self._write_counts(self._counts)

    def on_rank_lap(self, rank: int, lap: Lap) -> None:
        if lap.loss is None:
            return  # a skipped batch
        warming = rank not in self._warm
        self._warm.add(rank)
        self._unwritten[rank] = lap.seconds / lap.steps
        if rank or self._counts is None:
            return
        self._launch.add(lap, warming)
        self._recent.add(lap, warming)
        if self._every_steps:
            due = lap.step % self._every_steps < lap.steps
        else:
            due = time.monotonic() - self._printed_at >= self._spec.every.amount
        if due:
            self._print(f"step {lap.step:,}", self._counts, self._recent.step_seconds)
            self._recent, self._printed_at = _StepTime(), time.monotonic()

    def on_tick(self) -> None:
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self._write_times()

    def additions(self) -> dict[str, Any]:
        counts, seconds = self._counts, self._launch.step_seconds
        if counts is None or not seconds:
            return {}
        ranks = [{"rank": rank, **counts.usage(seconds, rank)} for rank in range(len(counts.model))]
        peak = {"peak": counts.peak, "peak_source": counts.source}
        return {"flops": counts.usage(seconds) | peak | {"ranks": ranks}}

    def close(self) -> None:
        self._write_times()
        if self._counts and self._launch.step_seconds:
            self._print("overall", self._counts, self._launch.step_seconds)

    def _print(self, when: str, counts: FlopCounts, seconds: float) -> None:
        for rank in [None] if self._spec.whole_model else range(len(counts.model)):
            used = counts.usage(seconds, rank)
            self._screen.say(
                f"{when}{'' if rank is None else f'  rank {rank}'}  "
                f"model {_scaled(used['model_flops'])}FLOP  "
                f"hardware {_scaled(used['hardware_flops'])}FLOP  {1000 * seconds:.3f} ms a step  "
                f"MFU {100 * used['mfu']:.3g}%  HFU {100 * used['hfu']:.3g}%  "
                f"of a {counts.source} peak of {_scaled(counts.peak)}FLOP/s a worker"
            )

    def _write_counts(self, counts: FlopCounts) -> None:
        if self._files is None:
            return
        # An earlier group may have had more ranks.
        self._unwritten.clear()
        for kind in ("flops", "time_step"):
            self._files.remove(f"{kind}_rank_[0-9]*.txt")
        for rank, (model, hardware) in enumerate(zip(counts.model, counts.hardware, strict=True)):
            lines = _sample("flops", "model_flops", rank, round(model))
            lines += _sample("flops", "hardware_flops", rank, round(hardware))
            self._files.replace(f"flops_rank_{rank}.txt", lines)

    def _write_times(self) -> None:
        self._written_at = time.monotonic()
        while self._files and self._unwritten:
            rank, seconds = self._unwritten.popitem()
            line = _sample("time_monitor", "per_step_time", rank, 1000 * seconds)
            self._files.replace(f"time_step_rank_{rank}.txt", line)


def _sample(name: str, kind: str, rank: int, value: float) -> bytes:
    now = round(1000 * time.time())
    return f'{name}{{type="{kind}", rank_id="{rank}"}} {value} {now}\n'.encode()


def _scaled(number: float) -> str:
    power = min((len(f"{number:.0f}") - 1) // 3, len(_PREFIXES) - 1)
    return f"{number / 1000**power:.4g} {_PREFIXES[power]}"
