"""`schedule`: the learning rate over the run."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from trainer.schema.base import Conflict, RunFacts, Spec, union_of
from trainer.schema.interval import EVERY_EPOCH, Interval, Span, SpanOrZero


class BaseScheduleSpec(Spec):
    if TYPE_CHECKING:
        type: Any = None  # Each subclass declares its own.

    warmup: SpanOrZero = Interval(0, "steps")
    """Steps or epochs over which the rate rises linearly to its peak."""


class AnnealingSpec(BaseScheduleSpec):
    """A schedule that is laid out over the whole run, and so needs `epochs` or `steps`."""

    final_factor: float = Field(default=0.0, ge=0, le=1)
    """Where the rate ends, as a share of its peak."""

    def conflicts(self, run: RunFacts) -> Iterator[Conflict]:
        if run.open_ended:
            reason = "This schedule is laid out over the whole run. Set epochs or steps."
            yield Conflict("schedule.type", reason, ("epochs", "steps"))


class ConstantSpec(BaseScheduleSpec):
    """One rate throughout."""

    type: Literal["constant"] = "constant"


class CosineSpec(AnnealingSpec):
    """Half a cosine wave, from the peak down."""

    type: Literal["cosine"] = "cosine"


class LinearSpec(AnnealingSpec):
    """A straight line, from the peak down."""

    type: Literal["linear"] = "linear"


class WsdSpec(AnnealingSpec):
    """Warm up, stay at the peak, then decay in a straight line."""

    type: Literal["wsd"] = "wsd"

    decay_fraction: float = Field(default=0.2, gt=0, le=1)
    """The last share of the steps after warm-up, over which the rate falls."""


class StepSpec(BaseScheduleSpec):
    """A drop at fixed intervals."""

    type: Literal["step"] = "step"

    every: Span = Interval(10, "epochs")
    """Steps or epochs between drops, counted from the end of the warm-up."""

    gamma: float = Field(default=0.1, gt=0, le=1)
    """Each drop multiplies the rate by this."""


class ExponentialSpec(BaseScheduleSpec):
    """A smooth exponential decay."""

    type: Literal["exponential"] = "exponential"

    every: Span = EVERY_EPOCH
    """Steps or epochs over which the rate falls by `gamma`."""

    gamma: float = Field(default=0.95, gt=0, le=1)
    """What is left of the rate after `every`."""


if TYPE_CHECKING:
    ScheduleSpec = BaseScheduleSpec
else:
    ScheduleSpec = union_of(BaseScheduleSpec, __name__, default=ConstantSpec)
