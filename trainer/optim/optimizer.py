"""What the step needs of an optimizer, and the built-in ones: a rule with parameter groups."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor

from trainer.optim.groups import assign_groups
from trainer.optim.rules import Tensors, build_rule
from trainer.schema.optimizer import RuleSpec

Shapes = Mapping[str, torch.Size]
"""The trainable parameters, in their order in the flat vector."""


def by_name(flat: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    pieces = flat.split([shape.numel() for shape in shapes.values()])
    return {
        name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


class Optimizer(ABC):
    """It holds no state: that is in the slots, which the step passes in."""

    scheduled = 1
    """How many of `numbers` follow the schedule. They come first; the rest follow the update."""

    def __init__(self, shapes: Shapes, clip_norm: float | None) -> None:
        self.shapes = shapes
        self._clip_norm = clip_norm

    def clipping(self, norm: Tensor) -> Tensor:
        """The factor on a gradient of this norm."""
        if self._clip_norm is None:
            return torch.ones_like(norm)
        return (self._clip_norm / (norm + 1e-6)).clamp(max=1.0)

    @abstractmethod
    def new_slots(self, weights: Tensor) -> list[Tensor]: ...

    @abstractmethod
    def name_slots(self, slots: Tensors) -> dict[str, Tensor]:
        """Views of the slots, as `SLOT/PARAMETER`."""

    @abstractmethod
    def numbers(self, update: int, factor: float) -> list[float]:
        """The scalars of one update, counted from 1, at `factor` times the peak learning rate."""

    @abstractmethod
    def update(self, weights: Tensor, gradient: Tensor, slots: Tensors, numbers: Tensors) -> None:
        """Change the weights and slots in place. It may overwrite `gradient`."""


class RuleOptimizer(Optimizer):
    def __init__(self, spec: RuleSpec, shapes: Shapes) -> None:
        super().__init__(shapes, spec.clip_norm)
        self._rule = build_rule(spec)
        self._rates = [spec.lr, *(spec.lr if g.lr is None else g.lr for g in spec.groups)]
        self.scheduled = len(self._rates)
        self._decays = [
            spec.weight_decay,
            *(spec.weight_decay if g.weight_decay is None else g.weight_decay for g in spec.groups),
        ]
        group_of = assign_groups(spec.groups, list(shapes))
        self._stretches = [
            (group, sum(shapes[name].numel() for name in names))
            for group, names in groupby(shapes, key=group_of.__getitem__)
        ]

    def new_slots(self, weights: Tensor) -> list[Tensor]:
        return [torch.zeros_like(weights) for _ in self._rule.slots]

    def name_slots(self, slots: Tensors) -> dict[str, Tensor]:
        return {
            f"{slot}/{name}": view
            for slot, flat in zip(self._rule.slots, slots, strict=True)
            for name, view in by_name(flat, self.shapes).items()
        }

    def numbers(self, update: int, factor: float) -> list[float]:
        rates = [rate * factor for rate in self._rates]
        return [*rates, *self._decays, *self._rule.numbers(update)]

    def update(self, weights: Tensor, gradient: Tensor, slots: Tensors, numbers: Tensors) -> None:
        groups = len(self._rates)
        rate = self._per_weight(numbers[:groups])
        decay = self._per_weight(numbers[groups : 2 * groups])
        if self._rule.decoupled_decay:
            weights.mul_(1 - rate * decay)
        else:
            gradient.add_(decay * weights)
        weights.sub_(self._rule.direction(gradient, slots, numbers[2 * groups :]).mul_(rate))

    def _per_weight(self, per_group: Tensors) -> Tensor:
        if len(self._stretches) == 1:
            return per_group[self._stretches[0][0]]
        return torch.cat([per_group[group].expand(size) for group, size in self._stretches])
