"""The learning rate, as a share of its peak, as a function of the step."""

import math
from collections.abc import Callable

from trainer.schema.schedule import (
    AnnealingSpec,
    ConstantSpec,
    CosineSpec,
    ExponentialSpec,
    LinearSpec,
    ScheduleSpec,
    StepSpec,
    WsdSpec,
)

Schedule = Callable[[int], float]
"""Takes the step's number, from 1."""


def build_schedule(spec: ScheduleSpec, last_step: int, steps_per_epoch: int) -> Schedule:
    """Make the schedule of a run of this length: a linear warm-up, and then the decay."""
    warmup = spec.warmup.steps(steps_per_epoch) or 0
    decay = _decay(spec, max(last_step - warmup, 1), steps_per_epoch)
    return lambda step: step / warmup if step <= warmup else decay(step - warmup - 1)


def _decay(spec: ScheduleSpec, length: int, steps_per_epoch: int) -> Callable[[int], float]:
    """The factor, given the steps that have been completed since the warm-up."""
    match spec:
        case ConstantSpec():
            return lambda done: 1.0
        case CosineSpec():
            return _annealed(spec, lambda done: (1 + math.cos(math.pi * done / length)) / 2)
        case LinearSpec():
            return _annealed(spec, lambda done: 1 - done / length)
        case WsdSpec(decay_fraction=fraction):
            return _annealed(spec, lambda done: min(1.0, (1 - done / length) / fraction))
        case StepSpec(gamma=gamma):
            every = spec.every.steps(steps_per_epoch) or 1
            return lambda done: gamma ** (done // every)
        case ExponentialSpec(gamma=gamma):
            every = spec.every.steps(steps_per_epoch) or 1
            return lambda done: math.pow(gamma, done / every)
    raise NotImplementedError(spec.type)


def _annealed(spec: AnnealingSpec, shape: Callable[[int], float]) -> Callable[[int], float]:
    floor = spec.final_factor
    return lambda done: floor + (1 - floor) * shape(done)
