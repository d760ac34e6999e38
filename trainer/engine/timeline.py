"""Converts between steps, epochs and positions in the stream of examples."""

from dataclasses import dataclass, replace
from typing import Self

from trainer.data.sources.base import Order
from trainer.schema.interval import Interval

OPEN_ENDED_EPOCHS = 1000
"""Where a run with no set length ends, if it has not stopped early."""


@dataclass(frozen=True)
class Timeline:
    """The length of a run, and where each of its steps and epochs ends."""

    examples: int
    """In the training split."""
    batch_size: int
    length: Interval
    origin_step: int = 0
    origin_position: int = 0
    """A point that the run has reached. Before it, the batch size may have been another."""
    order: Order | None = None
    """The training split's own, if it has one."""

    def from_here(self, step: int, position: int) -> Self:
        """The same run, counted on from a step that it has reached."""
        return replace(self, origin_step=step, origin_position=position)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.batch_size)

    @property
    def last_step(self) -> int:
        amount = int(self.length.amount)
        return amount if self.length.unit == "steps" else self.end_of_epoch(amount)

    def position(self, step: int) -> int:
        """The examples consumed once `step` is complete. No batch spans two epochs."""
        origin_epoch = self.origin_position // self.examples + 1
        past_origin_epoch = step - self.end_of_epoch(origin_epoch)
        if past_origin_epoch < 0:
            return self.origin_position + (step - self.origin_step) * self.batch_size
        epochs, steps = divmod(past_origin_epoch, self.steps_per_epoch)
        return (origin_epoch + epochs) * self.examples + steps * self.batch_size

    def epoch(self, step: int) -> int:
        """The epoch that `step` belongs to, from 1."""
        return -(-self.position(step) // self.examples)

    def next_due(self, interval: Interval, after: int) -> int | None:
        """The first step past `after` at which an interval ends. None for a time."""
        amount = int(interval.amount)
        if interval.unit == "steps":
            return (after // amount + 1) * amount
        if interval.unit == "epochs":
            completed = self.position(after) // self.examples
            return self.end_of_epoch((completed // amount + 1) * amount)
        return None

    def is_due(self, interval: Interval, step: int) -> bool:
        amount = int(interval.amount)
        if interval.unit == "steps":
            return step % amount == 0
        return interval.unit == "epochs" and self.position(step) % (amount * self.examples) == 0

    def end_of_epoch(self, epoch: int) -> int:
        """The last step of an epoch that ends at the origin or later."""
        completed, offset = divmod(self.origin_position, self.examples)
        rest_of_epoch = -(-(self.examples - offset) // self.batch_size)
        return self.origin_step + rest_of_epoch + (epoch - completed - 1) * self.steps_per_epoch


@dataclass(frozen=True)
class Calendar:
    """Steps that fall due by an interval, or because they or their epochs are listed."""

    timeline: Timeline
    every: Interval | None
    epochs: frozenset[int] = frozenset()
    steps: frozenset[int] = frozenset()

    def next_due(self, after: int) -> int | None:
        timeline = self.timeline
        completed = timeline.position(after) // timeline.examples
        dues = [
            timeline.next_due(self.every, after) if self.every else None,
            *(timeline.end_of_epoch(epoch) for epoch in self.epochs if epoch > completed),
            *(step for step in self.steps if step > after),
        ]
        return min(filter(None, dues), default=None)

    def is_due(self, step: int) -> bool:
        epochs, rest = divmod(self.timeline.position(step), self.timeline.examples)
        listed = step in self.steps or (not rest and epochs in self.epochs)
        return listed or (self.every is not None and self.timeline.is_due(self.every, step))
