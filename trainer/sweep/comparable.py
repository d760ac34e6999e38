"""What a sweep ranks by: a metric that means the same at all of its points."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.builder.objectives import VALID, numeric_metrics
from trainer.builder.plan import Plan
from trainer.data import splits
from trainer.engine.objective import Objective
from trainer.errors import refuse
from trainer.schema.data.reading import ReadingSpec
from trainer.signature import WEIGHT, Target
from trainer.sweep.point import Point, Values

_SPLIT_KEYS = ("path", "target", "valid", "test", "split_seed", "folds", "fold", "group", "time")
# These decide which rows have a label, and what it is.
_READING_KEYS = ("missing", "layout", *ReadingSpec.model_fields)


@dataclass(frozen=True)
class ValidationSetup:
    """What a point's validation scores measure."""

    objective: Objective
    metrics: tuple[Objective, ...]
    """All that are one number, with the loss first."""
    label: str
    split: str
    """The settings that choose the examples."""
    examples: str
    """A hash of their places and targets, which two files may share."""

    @classmethod
    def of(cls, plan: Plan) -> Self | None:
        """Describe a plan's validation. None without a validation set."""
        if (valid := plan.dataset.valid) is None:
            return None
        data, fitted = plan.spec.data, plan.dataset.preprocessing
        # The loss of a regression is in deviations of the training labels.
        target = plan.task.data.target or Target("none")
        unit = {"loss": f" in units of {target.scale}"}
        metrics = {
            VALID + name: Objective(
                VALID + name, higher, meaning=plan.task.meaning(name) + unit.get(name, "")
            )
            for name in numeric_metrics(plan.task)
            if (higher := _direction(plan, name)) is not None
        }
        own = plan.objective
        # A score per token depends on what the tokens are.
        label = fitted.digests[splits.VALID] if target.vocabulary else getattr(data, "label", None)
        keys = ("valid",) if isinstance(data.valid, str) else _SPLIT_KEYS
        choice = [getattr(data, key, None) for key in (*keys, *_READING_KEYS, "weight")]
        # `data.columns` may make a class of `NA`, whose rows are otherwise skipped.
        choice.append(None if isinstance(data.valid, str) else fitted.classes)
        coding = fitted.classes, target.mean, target.scale
        examples = hashlib.sha256(repr(coding).encode())
        lines = valid.locate(slice(None)).lines
        for array in (lines, *(valid.arrays.get(n, ()) for n in (target.field, WEIGHT))):
            examples.update(np.ascontiguousarray(array).data)
        return cls(
            Objective(own.metric, own.higher_is_better, meaning=metrics[own.metric].meaning),
            tuple(metrics.values()),
            repr((fitted.label_kind, label)),
            repr(choice),
            examples.hexdigest(),
        )

    def metric(self, name: str) -> Objective | None:
        return next((each for each in self.metrics if each.metric == name), None)


def _direction(plan: Plan, name: str) -> bool | None:
    """Whether higher is better, as the task says or else as the objective does."""
    known, own = plan.task.higher_is_better(name), plan.objective
    return own.higher_is_better if known is None and own.metric == VALID + name else known


@dataclass(frozen=True)
class Criterion:
    """The metric that a sweep is ranked by, if there is one."""

    objective: Objective | None
    why: str = ""
    """Why there is none, or why it is not the points' own."""

    def needed_by(self, sweeper: str) -> Objective:
        """The objective, for a sweeper that cannot do without one."""
        if self.objective is None:
            raise refuse(sweeper, f"A search compares its points' scores, and {self.why}.")
        return self.objective


def criterion_for(points: Mapping[Point, ValidationSetup | None]) -> Criterion:
    """The points' objective if it compares, or else the first of their metrics that does."""
    # Each fold has its own examples and class weights, so it is compared with the same fold.
    repeats: dict[Values, list[ValidationSetup]] = defaultdict(list)
    for point, validation in points.items():
        if validation:
            repeats[point.repeat].append(validation)
    if not repeats:
        return Criterion(None, "there is no validation set")

    def agree(on: Callable[[ValidationSetup], Hashable]) -> bool:
        return all(len(set(map(on, group))) == 1 for group in repeats.values())

    if not agree(lambda each: each.label):
        return Criterion(None, "the points predict different labels or tokens")
    if not (agree(lambda each: each.split) or agree(lambda each: each.examples)):
        return Criterion(None, "the points are scored on different examples")
    everyone = [validation for group in repeats.values() for validation in group]
    own = everyone[0].objective
    why = "the points have different objectives"
    if len({(each.objective.metric, each.objective.higher_is_better) for each in everyone}) == 1:
        if agree(lambda each: each.objective):
            return Criterion(own)
        why = f"{own.metric} does not mean the same at every point"

    def is_shared(name: str) -> bool:
        return all(each.metric(name) for each in everyone) and agree(lambda each: each.metric(name))

    shared = next((each for each in everyone[0].metrics if is_shared(each.metric)), None)
    return Criterion(shared, why if shared else f"{why}, and they share no other metric")
