"""Finds the threshold at which a metric is best. A *cut* is a threshold as log odds."""

from collections.abc import Callable
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

PARTS = 5
_SUREST = 30.0
"""Log odds beyond which a probability rounds to 0 or 1."""
_TRIED_AT_ONCE = 24


class Decidable(Protocol):
    """Predictions that say yes wherever the log odds are above a cut."""

    @property
    def odds(self) -> Tensor:
        """With a prediction along the first axis."""

    @property
    def positives(self) -> Tensor:
        """Like `odds`: where yes is right."""

    def take(self, chosen: Tensor) -> Self: ...

    def decided(self, cuts: Tensor) -> Self:
        """The same predictions at one cut, or at one for each."""


D = TypeVar("D", bound=Decidable)


def candidates(predictions: Decidable) -> Tensor:
    """List the cuts that can be best, ascending: 0, above all, and just under each positive.

    Each lies halfway between two scores, so that a last bit of either changes no decision.
    """
    odds = predictions.odds.clamp(-_SUREST, _SUREST)
    scores = odds.unique()
    under = (scores + torch.cat([scores[:1] - 2, scores[:-1]])) / 2
    of_positives = under[torch.searchsorted(scores, odds[predictions.positives])]
    cuts: Tensor = torch.cat([of_positives, scores[-1:] + 1, scores.new_zeros(1)]).unique()
    return cuts


def best_of(cuts: Tensor, gains: Tensor) -> Tensor:
    """The cut of the highest gain, and of several the one nearest to even odds."""
    gains = gains.nan_to_num(-torch.inf, neginf=-torch.inf)
    best = cuts[gains == gains.max()]
    return best[best.abs().argmin()]


def search(cuts: Tensor, gain: Callable[[Tensor], float]) -> Tensor:
    """Find a good cut for a gain that is slow to compute, by narrowing in on the best of a few."""
    tried: dict[float, float] = {}
    while True:
        places = torch.linspace(0, len(cuts) - 1, _TRIED_AT_ONCE).round().long().unique()
        tried |= {float(cut): gain(cut) for cut in cuts[places] if float(cut) not in tried}
        best = best_of(cuts.new_tensor([*tried]), cuts.new_tensor([*tried.values()]))
        if len(places) == len(cuts):
            return best
        at, reach = int(torch.searchsorted(cuts, best)), len(cuts) // (_TRIED_AT_ONCE - 1) + 1
        cuts = cuts[max(at - reach, 0) : at + reach + 1]


def cross_fitted(predictions: D, choose: Callable[[D], Tensor]) -> D:
    """Decide each of a few parts at the cut that the others choose, so none chooses its own."""
    parts = torch.arange(len(predictions.odds)) % PARTS
    cuts = torch.stack([choose(predictions.take(parts != part)) for part in range(PARTS)])
    return predictions.decided(cuts[parts])
