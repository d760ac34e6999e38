"""What the step needs of an optimizer, and the built-in ones: a rule with parameter groups."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby

import torch
from torch import Tensor, nn

from trainer.errors import Problems, did_you_mean
from trainer.optim.centralization import centralize, centralized_names
from trainer.optim.rules import Tensors, build_rule
from trainer.runtime.names import matches
from trainer.schema.optimizer import GroupSpec, RuleSpec

Shapes = Mapping[str, torch.Size]
"""The trainable parameters, in their order in the flat vector."""


def by_name(flat: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """Cut a flat vector into a view for each parameter."""
    pieces = flat.split([shape.numel() for shape in shapes.values()])
    return {
        name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)
    }


def shapes_within(shapes: Shapes, piece: slice) -> Shapes:
    """The size of each parameter within a piece. All names stay, for the groups' patterns."""
    ends = accumulate(shape.numel() for shape in shapes.values())
    return {
        name: torch.Size([max(min(end, piece.stop) - max(end - shape.numel(), piece.start), 0)])
        for (name, shape), end in zip(shapes.items(), ends, strict=True)
    }


def trainable_shapes(model: nn.Module) -> Shapes:
    return {name: p.shape for name, p in model.named_parameters() if p.requires_grad}


class Optimizer(ABC):
    """Updates one flat vector of weights. Its state is in slots, which the step passes in."""

    scheduled = 1
    """How many of `numbers` follow the schedule. They come first; the rest follow the update."""

    is_elementwise = False
    """Whether a weight's update needs no other weight, so that it can be done in pieces."""

    def __init__(self, shapes: Shapes, clip_norm: float | None) -> None:
        self.shapes = shapes
        self._clip_norm = clip_norm

    def clipping(self, norm: Tensor) -> Tensor:
        """The factor that clips a gradient of this norm."""
        if self._clip_norm is None:
            return torch.ones_like(norm)
        return (self._clip_norm / (norm + 1e-6)).clamp(max=1.0)

    @abstractmethod
    def over(self, shapes: Shapes) -> "Optimizer":
        """The same optimizer for the same parameters in other shapes, such as a rank's slices."""

    @abstractmethod
    def new_slots(self, weights: Tensor) -> list[Tensor]:
        """Make the state before the first update."""

    @abstractmethod
    def name_slots(self, slots: Tensors) -> dict[str, Tensor]:
        """Views of the slots, as `SLOT/PARAMETER`."""

    @abstractmethod
    def numbers(self, update: int, factor: float) -> list[float]:
        """The scalars of one update, counted from 1, at `factor` times the peak learning rate."""

    @abstractmethod
    def update(self, weights: Tensor, gradient: Tensor, slots: Tensors, numbers: Tensors) -> None:
        """Change the weights and slots in place. It may overwrite `gradient`."""

    def fuses(self, weights: Tensor) -> bool:
        """Whether `update_fused` takes these weights, in place of `update`."""
        return False

    def update_fused(
        self, vectors: Tensors, numbers: Tensors, divisor: Tensor, skips: Tensor | None
    ) -> None:
        """Do as `update` with no temporary, unless `skips` is 1.

        `vectors` are the weights, the gradient times `divisor`, and the slots.
        """
        raise NotImplementedError


class RuleOptimizer(Optimizer):
    """A built-in rule, with a learning rate and weight decay for each parameter group."""

    is_elementwise = True

    def __init__(self, spec: RuleSpec, shapes: Shapes) -> None:
        super().__init__(shapes, spec.clip_norm)
        self.spec = spec
        self._rule = build_rule(spec)
        self.centralized = set(centralized_names(spec.centralize, shapes))
        if self.centralized:
            self.is_elementwise = False  # a row's mean needs the whole row
        self._rates = [spec.lr, *(spec.lr if g.lr is None else g.lr for g in spec.groups)]
        self.scheduled = len(self._rates)
        self._decays = [
            spec.weight_decay,
            *(spec.weight_decay if g.weight_decay is None else g.weight_decay for g in spec.groups),
        ]
        group_of = assign_groups(spec.groups, list(shapes))
        self._spans = [
            (group, sum(shapes[name].numel() for name in names))
            for group, names in groupby(shapes, key=group_of.__getitem__)
        ]

    def over(self, shapes: Shapes) -> "RuleOptimizer":
        return RuleOptimizer(self.spec, shapes)

    def piece(self, piece: slice) -> "RuleOptimizer":
        """The optimizer of one piece of the flat vector."""
        return self.over(shapes_within(self.shapes, piece))

    def slots_within(self, slots: Tensors, piece: slice) -> list[Tensor]:
        """Views of the slots, for the optimizer of that piece."""
        return [slot[piece] for slot in slots]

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
        if self.centralized:
            gradient = self._centralize(gradient)
        weights.sub_(self._direction(gradient, slots, numbers[2 * groups :]).mul_(rate))

    def _centralize(self, gradient: Tensor) -> Tensor:
        views = by_name(gradient, self.shapes).items()
        return torch.cat(
            [(centralize(g) if n in self.centralized else g).flatten() for n, g in views]
        )

    def _direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        return self._rule.direction(gradient, slots, numbers)

    def _per_weight(self, per_group: Tensors) -> Tensor:
        if len(self._spans) == 1:
            return per_group[self._spans[0][0]]
        return torch.cat([per_group[group].expand(size) for group, size in self._spans])


def assign_groups(groups: Sequence[GroupSpec], names: list[str]) -> dict[str, int]:
    """Each parameter's group: from 1 in the config's order, or 0 for the optimizer's own."""
    problems = Problems()
    group_of = dict.fromkeys(names, 0)
    for number, group in enumerate(groups, start=1):
        matched = [name for name in names if matches(name, group.match)]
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
