"""At which steps the weights are kept. It follows from the config, so no resume can change it."""

from dataclasses import dataclass

from trainer.engine.timeline import Timeline
from trainer.schema.callbacks.recorders import LandscapeSpec


@dataclass(frozen=True)
class Stops:
    spec: LandscapeSpec
    timeline: Timeline
    may_end_early: bool

    @property
    def intervals(self) -> list[list[int]]:
        """Each listed interval's steps."""
        return [[self.step_of(point) for point in points] for points in self.spec.listed]

    def step_of(self, point: int) -> int:
        """By the steps of an epoch, which unlike `end_of_epoch` also holds before a resume."""
        return point * (self.timeline.steps_per_epoch if self.spec.unit == "epochs" else 1)

    def up_to(self, step: int) -> set[int]:
        """Those that are still wanted once the run has reached `step`."""
        if self.spec.intervals:
            return {stop for steps in self.intervals for stop in steps if stop <= step}
        return set(range(0, step + 1, self._stride(step)))

    def next_after(self, step: int) -> int | None:
        if self.spec.intervals:
            return min((s for steps in self.intervals for s in steps if s > step), default=None)
        stride = self._stride(step + 1)
        return (step // stride + 1) * stride

    def _stride(self, step: int) -> int:
        """A power of two, so that a longer run wants only stops that a shorter one has kept."""
        horizon = self.timeline.last_step
        if self.may_end_early:
            horizon = max(step, min(horizon, self.timeline.steps_per_epoch))
        return 1 << (horizon // self.spec.points).bit_length()
