"""A rule with its parameter groups and clipping."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from itertools import groupby

import torch
from torch import Tensor

from trainer.errors import Problems, did_you_mean
from trainer.optim.rules import Tensors, build_rule
from trainer.spec.optimizer import OptimizerSpec


class Optimizer:
    def __init__(self, spec: OptimizerSpec, sizes: Mapping[str, int]) -> None:
        """`sizes` has the trainable parameters, in their order in the flat vector."""
        self.spec = spec
        self.rule = build_rule(spec)
        self._rates = [spec.lr, *(spec.lr if g.lr is None else g.lr for g in spec.groups)]
        self._decays = [
            spec.weight_decay,
            *(spec.weight_decay if g.weight_decay is None else g.weight_decay for g in spec.groups),
        ]
        group_of = _assign_groups(spec, list(sizes))
        self._stretches = [
            (group, sum(sizes[name] for name in names))
            for group, names in groupby(sizes, key=group_of.__getitem__)
        ]

    def numbers(self, update: int, factor: float) -> list[float]:
        """The scalars of one update, at `factor` times the peak learning rate."""
        return [*[rate * factor for rate in self._rates], *self._decays, *self.rule.numbers(update)]

    def clipping(self, norm: Tensor) -> Tensor:
        """The factor on a gradient of this norm."""
        if self.spec.clip_norm is None:
            return torch.ones_like(norm)
        return (self.spec.clip_norm / (norm + 1e-6)).clamp(max=1.0)

    def update(
        self, weights: Tensor, gradient: Tensor, slots: Tensors, numbers: Tensors
    ) -> tuple[Tensor, Tensors]:
        """The new weights and slots."""
        groups = len(self._rates)
        rate = self._per_weight(numbers[:groups])
        decay = self._per_weight(numbers[groups : 2 * groups])
        if self.rule.decoupled_decay:
            weights = weights * (1 - rate * decay)
        else:
            gradient = gradient + decay * weights
        direction, slots = self.rule.direction(gradient, slots, numbers[2 * groups :])
        return weights - rate * direction, slots

    def _per_weight(self, per_group: Tensors) -> Tensor:
        if len(self._stretches) == 1:
            return per_group[self._stretches[0][0]]
        return torch.cat([per_group[group].expand(size) for group, size in self._stretches])


def _assign_groups(spec: OptimizerSpec, names: list[str]) -> dict[str, int]:
    """Each parameter's group: from 1 in the config's order, or 0 for the optimizer's own."""
    problems = Problems()
    group_of = dict.fromkeys(names, 0)
    for number, group in enumerate(spec.groups, start=1):
        matched = [name for name in names if fnmatchcase(name, group.match)]
        unclaimed = [name for name in matched if not group_of[name]]
        group_of.update(dict.fromkeys(unclaimed, number))
        if not matched:
            problems.add(
                "optimizer.groups",
                f'"{group.match}" matches no trainable parameter.{did_you_mean(group.match, names)}'
                f"\nThey are: {', '.join(names[:12])}{', ...' * (len(names) > 12)}",
            )
        elif not unclaimed:
            problems.add(
                "optimizer.groups",
                f'Earlier groups take all that "{group.match}" matches. Put it before them.',
            )
    problems.raise_if_any()
    return group_of
