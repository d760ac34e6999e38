"""Builds a task for each of several labels, from the keys that suit it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from trainer.errors import InputError, Problem, Problems, refuse
from trainer.schema.task.base import SupervisedSpec
from trainer.schema.task.labelled import HeadSpec
from trainer.signature import DataInfo, Target
from trainer.tasks import classification, multilabel, regression
from trainer.tasks.regression.quantiles import quantile_keys
from trainer.tasks.supervised import SupervisedTask

_BUILDERS: dict[str, Callable[[SupervisedSpec, DataInfo], Any]] = {
    "classification": classification.build,
    "multilabel": multilabel.build,
    "regression": regression.build,
}
_Settings = dict[str, Any]


@dataclass(frozen=True)
class Head:
    """One label's task, and its place among all targets and outputs."""

    name: str
    task: SupervisedTask
    targets: slice
    outputs: slice
    factor: float
    """Of its loss. It makes up for the examples that lack the label, as all share one count."""

    def has_label(self, targets: Tensor) -> Tensor:
        return ~targets[:, self.targets.start].isnan()

    def own_targets(self, targets: Tensor) -> Tensor:
        """Its part of the targets, as its task takes them. A missing one is 0."""
        own = targets[:, self.targets].nan_to_num().reshape(-1, *self.task.target.shape)
        return own.long() if self.task.target.kind == "classification" else own


def build_heads(spec: SupervisedSpec, data: DataInfo) -> list[Head]:
    """Build every label's task. A key of `task` that suits none of them is refused."""
    assert data.target is not None
    labels: dict[str, HeadSpec] = getattr(spec, "labels", {})
    specs = {name: labels.get(name, HeadSpec()) for name in data.target.heads}
    if not (total := sum(head.weight for head in specs.values())):
        raise refuse("task.labels", "Every label weighs 0, so nothing would be learnt.")

    for node, each in {"task": spec, **{f"task.labels.{n}": s for n, s in specs.items()}}.items():
        if each.threshold is not None:
            raise refuse(f"{node}.threshold", "It is for a single label, and not for task=multi.")
    offers, problems, heads = list(_offers(spec)), Problems(), list[Head]()
    refusals: list[list[Problem]] = [[] for _ in offers]
    taken, targets, outputs = set[int](), slice(0, 0), slice(0, 0)
    for name, target, examples in _with_counts(data.target):
        own = replace(data, target=target, examples=examples)
        with problems.collect():
            task = _build(name, specs[name].stated(), own, offers, taken, refusals)
            targets = slice(targets.stop, targets.stop + (target.shape or (1,))[0])
            outputs = slice(outputs.stop, outputs.stop + target.width)
            factor = specs[name].weight / total * data.examples / examples
            heads.append(Head(name, task, targets, outputs, factor))
    problems.raise_if_any()
    for at, (key, _) in enumerate(offers):
        if at not in taken:
            reasons = "".join(f"\n{r}" for r in dict.fromkeys(p.reason for p in refusals[at]))
            problems.add(f"task.{key}", f"It applies to none of the labels.{reasons}")
    problems.raise_if_any()
    return heads


def _with_counts(whole: Target) -> Iterator[tuple[str, Target, int]]:
    """Each label with the counts of its classes, and its number of training examples."""
    start = 0
    for name, target in whole.heads.items():
        examples, *counts = whole.counts[start : (start := start + 1 + len(target.classes))]
        yield name, replace(target, counts=counts), examples


def _offers(spec: SupervisedSpec) -> Iterator[tuple[str, Any]]:
    """The keys of `task` with their values, the loss first. Each metric is offered alone."""
    for key, value in spec.stated().items():
        yield from ((key, [item]) for item in value) if key == "metrics" else [(key, value)]


def _build(
    name: str,
    stated: _Settings,
    data: DataInfo,
    offers: list[tuple[str, Any]],
    taken: set[int],
    refusals: list[list[Problem]],
) -> SupervisedTask:
    """Build a label's task from its own keys, and from each offer that the task does not refuse."""
    assert data.target is not None
    build = _BUILDERS[data.target.kind]
    settled = quantile_keys(data.target)
    shared: _Settings = {}
    for at, (key, value) in enumerate(offers):
        if key in stated:
            continue
        more = shared | {key: shared.get(key, []) + value if key == "metrics" else value}
        try:
            build(SupervisedSpec(**settled | more | _only(stated, "loss", "quantiles")), data)
        except InputError as error:
            refusals[at] += error.problems
        else:
            shared = more
            taken.add(at)
    spec = SupervisedSpec(**settled | shared | stated)
    if spec.has_own_loss:
        key = f"task.labels.{name}.loss" if "loss" in stated else "task.loss"
        raise refuse(key, "For your own loss of several labels, write a task: see task._target_.")
    try:
        task: SupervisedTask = build(spec, data)
    except InputError as error:
        own = f"task.labels.{name}."
        renamed = (replace(p, subject=p.subject.replace("task.", own, 1)) for p in error.problems)
        raise InputError(*renamed) from None
    return task


def _only(settings: _Settings, *keys: str) -> _Settings:
    return {key: settings[key] for key in keys if key in settings}
