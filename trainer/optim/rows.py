"""A built-in optimizer's update of some rows of an embedding table."""

import torch
from torch import Tensor

from trainer.optim.centralization import centralize
from trainer.optim.optimizer import RuleOptimizer, assign_groups
from trainer.optim.rules import Tensors, build_rule


class _OfRows(RuleOptimizer):
    """The optimizer of one table, which is given some of its rows and no flat vector."""

    def _centralize(self, gradient: Tensor) -> Tensor:
        return centralize(gradient)


class RowOptimizer:
    """Applies an optimizer's rule, with the rate and decay of the table's group, to any rows."""

    def __init__(self, whole: RuleOptimizer, name: str) -> None:
        spec, groups = whole.spec, whole.scheduled
        self.slots = build_rule(spec).slots
        self._alone = _OfRows(spec.model_copy(update={"groups": []}), {name: torch.Size([1])})
        self._alone.centralized = whole.centralized & {name}
        group = assign_groups(spec.groups, list(whole.shapes))[name]
        of_rule = len(self._alone.numbers(1, 1.0)) - 2
        self._places = [group, groups + group, *range(2 * groups, 2 * groups + of_rule)]

    def update(self, weights: Tensor, gradient: Tensor, slots: Tensors, numbers: Tensors) -> None:
        """Do as `Optimizer.update`, with the numbers of the whole optimizer."""
        self._alone.update(weights, gradient, slots, [numbers[place] for place in self._places])
