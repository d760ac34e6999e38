"""A metric with its direction."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Objective:
    """The metric that ranks weights or runs, and which way is better."""

    metric: str
    higher_is_better: bool
    min_gain: float = 0.0
    """A gain of this size or less is no improvement."""
    meaning: str = ""
    """What the metric's values depend on besides its name."""

    @property
    def definition(self) -> str:
        """A text that is equal for two objectives whose scores can be compared."""
        direction = "maximize" if self.higher_is_better else "minimize"
        return f"{direction} {self.metric} {self.meaning}".rstrip()

    def score(self, metrics: Mapping[str, Any]) -> float | None:
        """The metric, signed so that higher is better. None if it is absent or not finite."""
        value = metrics.get(self.metric)
        if value is None or not math.isfinite(value):
            return None
        return float(value if self.higher_is_better else -value)

    def improves(self, metrics: Mapping[str, Any], on: Mapping[str, Any]) -> bool:
        """Whether `metrics` beat those of `on` by more than `min_gain`."""
        new, old = self.score(metrics), self.score(on)
        return new is not None and (old is None or new - old > self.min_gain)
