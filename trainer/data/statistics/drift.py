"""Checks that later data resembles the training data, as another unit or pixel range would not."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from trainer.data.cells import Floats
from trainer.data.saved import Saved
from trainer.data.statistics.outliers import without_outliers
from trainer.errors import refuse

_FEWEST_FITTED = 20
_FEWEST_OUTSIDE = 5
_FEWEST_SMALL = 10
_STRETCH = 20
_REACH = 1.5
_REACH_OF_SERIES = 5.0
_SMALLER = 10.0
_SERIAL_CORRELATION = 0.8


class ValueProfile(Saved):
    """What one quantity's training values were like. Zeros are left out: they have no unit."""

    low: float
    high: float
    """The range, without outliers."""
    typical: float
    """The median magnitude."""
    floor: float
    """No stretch of consecutive values was mostly smaller than this."""
    series: bool
    """Each value was near the one before it, so later ones may well go on beyond the range."""

    @classmethod
    def fit(cls, values: NDArray[Any]) -> Self | None:
        """Profile the training values, or a sample, in their order. None if too few."""
        known = _finite(values)
        nonzero = known[known != 0]
        if len(nonzero) < _FEWEST_FITTED or not np.ptp(known):
            return None
        ordered, sizes = np.sort(nonzero), np.abs(nonzero)
        usual = without_outliers(ordered)
        stretches = sizes[: len(sizes) - len(sizes) % _STRETCH].reshape(-1, _STRETCH)
        ranks = np.searchsorted(ordered, nonzero)
        return cls(
            low=float(usual[0]),
            high=float(usual[-1]),
            typical=float(np.median(sizes)),
            floor=float(min(np.quantile(sizes, 0.1), np.quantile(stretches, 0.25, axis=1).min())),
            series=bool(np.diff(ranks).var() < 2 * (1 - _SERIAL_CORRELATION) * ranks.var()),
        )

    def mismatch(self, values: NDArray[Any], series: bool = False) -> str | None:
        """A sentence on how `values` are unlike the training values; None if they are not.

        `series` says that they come later in time. A few odd values are never a mismatch.
        """
        known = _finite(values)
        nonzero = known[known != 0]
        if len(nonzero) < _FEWEST_OUTSIDE or not np.ptp(known):
            return None
        distinct = np.unique(nonzero)
        low, high = self._plausible(_REACH_OF_SERIES if series or self.series else _REACH)
        # The distinct values must agree, or one code for "missing" could decide.
        outside = all(((each < low) | (each > high)).mean() > 0.5 for each in (nonzero, distinct))
        middle, large = np.quantile(np.abs(nonzero), [0.5, 0.9])
        small = large <= self.floor and middle * _SMALLER <= self.typical
        if not (outside or (small and len(distinct) >= _FEWEST_SMALL)):
            return None
        return (
            f"The values run from {distinct[0]:.4g} to {distinct[-1]:.4g}, with a typical size of "
            f"{middle:.4g}. In training they ran from {self.low:.4g} to {self.high:.4g}, with a "
            f"typical size of {self.typical:.4g}. They may be in another unit or range."
        )

    def _plausible(self, reach: float) -> tuple[float, float]:
        """The range, widened by a factor, as a change of unit is one. Years may then go on."""
        near, far = sorted((abs(self.low), abs(self.high)))
        if self.low * self.high < 0 or near * _SMALLER < far:  # it reaches zero, and may cross it
            return self.low - (reach - 1) * far, self.high + (reach - 1) * far
        return (near / reach, far * reach) if self.low > 0 else (-far * reach, -near / reach)


def refuse_drift(subject: str, mismatch: str | None, allowed: bool, notices: list[str]) -> None:
    """Refuses a mismatch, or tells of it if it is `allowed` by `data.allow_drift`."""
    if mismatch and allowed:
        notices.append(f"{subject}: {mismatch}")
    elif mismatch:
        way_out = "Give them as in training or, if the change is real, set data.allow_drift=true."
        raise refuse(subject, f"{mismatch}\n{way_out}")


def _finite(values: NDArray[Any]) -> Floats:
    flat = np.asarray(values, np.float64).ravel()
    return flat[np.isfinite(flat)]
