"""Which examples a step takes, and which rank gets each, as a function of seed and position."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trainer.data.sources.shuffle import hashed
from trainer.engine.timeline import Timeline

Integers = NDArray[np.int64]

PADDING = -1
"""The key of a slot that only fills a pass up to its size, and has no weight."""

_ORDER_STREAM = 1
_NOISE_STREAM = 2


@dataclass(frozen=True)
class Division:
    """How a batch is cut: each rank takes `share` examples, in `passes` of `micro` each."""

    share: int
    micro: int

    @classmethod
    def of(cls, batch_size: int, micro_batch_size: int | None, ranks: int, fixed: bool) -> Self:
        """Divide a batch among ranks. With `fixed`, micro-batches do not depend on their number."""
        micro = min(micro_batch_size or batch_size, batch_size)
        if fixed:
            return cls(-(-batch_size // (micro * ranks)) * micro, micro)
        share = -(-batch_size // ranks)
        return cls(share, min(micro, share))

    @property
    def passes(self) -> int:
        return -(-self.share // self.micro)


@lru_cache(maxsize=2)
def _shuffle(seed: int, epoch: int, examples: int) -> Integers:
    # The hash is a bijection, so there are no ties and every sort gives the same order.
    return np.argsort(hashed(seed, _ORDER_STREAM, np.arange(examples) + epoch * examples))


def _examples_at(seed: int, timeline: Timeline, start: int, end: int) -> Integers:
    if timeline.order:
        return timeline.order(seed, np.arange(start, end))
    examples = timeline.examples
    epochs = range(start // examples, (end - 1) // examples + 1)
    return np.concatenate(
        [
            _shuffle(seed, epoch, examples)[
                max(start - epoch * examples, 0) : end - epoch * examples
            ]
            for epoch in epochs
        ]
    )


def batch_of(seed: int, timeline: Timeline, step: int) -> Integers:
    """The examples of one step, over all ranks."""
    start, end = timeline.position(step - 1), timeline.position(step)
    return _examples_at(seed, timeline, start, end)


def plan_passes(
    seed: int, timeline: Timeline, division: Division, rank: int, steps: range
) -> tuple[Integers, Integers]:
    """Return the examples of one rank's passes and their 32-bit keys for noise, a row a pass."""
    start = timeline.position(steps.start - 1)
    bounds = [start]
    while len(bounds) <= len(steps):
        batch_size, wanted = timeline.batch_size, len(steps) + 1 - len(bounds)
        end_of_epoch = (bounds[-1] // timeline.examples + 1) * timeline.examples
        bounds += [*range(bounds[-1] + batch_size, end_of_epoch, batch_size)[:wanted], end_of_epoch]
    del bounds[len(steps) + 1 :]
    starts, sizes = np.array(bounds[:-1])[:, None], np.diff(bounds)[:, None]

    own_slots = np.arange(division.passes * division.micro)
    slots = rank * division.share + own_slots
    # Padding repeats the batch's own examples, so that batch statistics stay sensible.
    positions = starts + slots % sizes
    rows = _examples_at(seed, timeline, start, bounds[-1])[positions - start]
    keys = (hashed(seed, _NOISE_STREAM, positions) >> np.uint64(32)).astype(np.int64)
    keys[(slots >= sizes) | (own_slots >= division.share)] = PADDING
    return rows.reshape(-1, division.micro), keys.reshape(-1, division.micro)
