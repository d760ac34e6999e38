"""Telling a rank that is slow from one that was unlucky."""

from dataclasses import dataclass
from typing import Self

from trainer.state import Lap

_TOLERATED_SHARE = 0.05
"""The share of a sink's time that is ignored: where ranks mostly communicate, it costs little."""
_FEWEST_SINKS = 4


@dataclass(frozen=True)
class Times:
    """The seconds that one rank spent in some sinks, by what it did."""

    steps: int = 0
    compute: float = 0.0
    wait: float = 0.0
    data: float = 0.0
    paused: float = 0.0
    """The part of `wait` in which the rank was kept from running."""

    @classmethod
    def of(cls, lap: Lap, paused: float) -> Self:
        compute = max(lap.seconds - lap.wait_seconds - lap.data_seconds, 0.0)
        return cls(lap.steps, compute, lap.wait_seconds, lap.data_seconds, paused)

    def __add__(self, other: "Times") -> "Times":
        return Times(**{name: own + vars(other)[name] for name, own in vars(self).items()})

    @property
    def own(self) -> float:
        """The time that was not spent waiting for other ranks."""
        return self.compute + self.data + self.paused

    @property
    def total(self) -> float:
        return self.compute + self.data + self.wait


class StragglerDetector:
    """A CUSUM test of one rank: it sums the time beyond the threshold, less what is saved."""

    def __init__(self, threshold: float, patience: float) -> None:
        self._threshold = threshold
        self._patience = patience
        self._excess = 0.0
        self.straggling = False
        self.own, self.usual = Times(), 0.0
        """Its times, and its peers' own time, since the sum was last 0."""

    def update(self, times: Times, usual: float) -> bool:
        """Add a sink in which its peers took `usual`. True if that makes it a straggler."""
        surplus = times.own - self._threshold * usual - _TOLERATED_SHARE * times.total
        # One hiccup is no pattern, however long it is.
        surplus = min(surplus, self._patience / _FEWEST_SINKS)
        self._excess = min(max(self._excess + surplus, 0.0), self._patience)
        self.own, self.usual = self.own + times, self.usual + usual
        if self._excess == 0:
            self.own, self.usual = Times(), 0.0
            if self.straggling:
                # So that a rank that comes and goes is named ever more rarely.
                self.straggling, self._patience = False, 2 * self._patience
        elif self._excess >= self._patience and not self.straggling:
            self.straggling = True
            return True
        return False
