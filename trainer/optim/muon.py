"""Muon for a model's hidden matrices, and AdamW for its other parameters."""

import math
from collections.abc import Iterable, Mapping
from itertools import groupby

import torch
from torch import Tensor

from trainer.errors import Problems
from trainer.optim.matrices import Matrices, Matrix
from trainer.optim.optimizer import RuleOptimizer, Shapes, assign_groups, by_name, shapes_within
from trainer.optim.orthogonalize import orthogonalize
from trainer.optim.rules import Tensors
from trainer.schema.optimizer import MuonSpec

_TYPICAL_ADAMW_STEP = 0.2
"""The root mean square of AdamW's update at a rate of 1."""


class Muon(RuleOptimizer):
    """Moves each matrix along its orthogonalized momentum, about as far as AdamW would.

    The first slot is the matrices' momentum, and AdamW's two cover only the other parameters.
    """

    spec: MuonSpec
    is_elementwise = False

    def __init__(self, spec: MuonSpec, shapes: Shapes, matrices: Mapping[str, Matrix]) -> None:
        super().__init__(spec, shapes)
        self.matrices = matrices
        self.matrix_shapes = {name: shape for name, shape in shapes.items() if name in matrices}
        self.other_shapes = {name: shape for name, shape in shapes.items() if name not in matrices}
        self.directions: Tensor | None = None
        """Where `shapes` are slices, the matrices' directions, filled in before each update."""
        self._runs = [
            (is_matrix, _size(shapes[name] for name in names))
            for is_matrix, names in groupby(shapes, key=matrices.__contains__)
        ]

    def over(self, shapes: Shapes) -> "Muon":
        return Muon(self.spec, shapes, self.matrices)

    def piece(self, piece: slice) -> "Muon":
        assert self.directions is not None, "a piece has no whole matrices"
        optimizer = self.over(shapes_within(self.shapes, piece))
        optimizer.directions = self.directions[self._parted_piece(piece)[0]]
        return optimizer

    def slots_within(self, slots: Tensors, piece: slice) -> list[Tensor]:
        of_matrices, of_others = self._parted_piece(piece)
        return [slots[0][of_matrices], *(slot[of_others] for slot in slots[1:])]

    def new_slots(self, weights: Tensor) -> list[Tensor]:
        return [weights.new_zeros(_size(shapes.values())) for shapes in self._slots.values()]

    def name_slots(self, slots: Tensors) -> dict[str, Tensor]:
        return {
            f"{slot}/{name}": view
            for (slot, shapes), flat in zip(self._slots.items(), slots, strict=True)
            for name, view in _views(flat, shapes).items()
        }

    def numbers(self, update: int, factor: float) -> list[float]:
        return [*super().numbers(update, factor), self.spec.momentum]

    def look_ahead(self, momentum: Tensor, gradient: Tensor, kept: Tensor | float) -> Tensor:
        """Move `momentum` on, and return what is to be orthogonalized."""
        _accumulate(momentum, gradient, kept)
        return (momentum - gradient).mul_(kept).add_(gradient) if self.spec.nesterov else momentum

    def direction_of(self, stack: Tensor) -> Tensor:
        """Turn a stack of whole matrices from `look_ahead` into their directions."""
        gain = _TYPICAL_ADAMW_STEP * math.sqrt(max(stack.shape[1:]))
        return orthogonalize(stack, self.spec.ns_steps).mul_(gain)

    def _direction(self, gradient: Tensor, slots: Tensors, numbers: Tensors) -> Tensor:
        (momentum, *adam_slots), (*adam_numbers, kept) = slots, numbers
        of_matrices, of_others = self._parted(gradient)
        if self.directions is None:
            directions = self._by_stacks(self.look_ahead(momentum, of_matrices, kept))
        else:
            _accumulate(momentum, of_matrices, kept)
            directions = _views(self.directions, self.matrix_shapes)
        others = self._rule.direction(of_others, adam_slots, adam_numbers)
        directions |= _views(others, self.other_shapes)
        return torch.cat([directions[name].flatten() for name in self.shapes])

    def _by_stacks(self, ahead: Tensor) -> dict[str, Tensor]:
        """The direction of each parameter. Matrices of one shape are orthogonalized together."""
        stacks: dict[Matrix, dict[str, Tensor]] = {}
        for name, view in _views(ahead, self.matrix_shapes).items():
            stacks.setdefault(self.matrices[name], {})[name] = view.view(-1, *self.matrices[name])
        directions: dict[str, Tensor] = {}
        for stack in stacks.values():
            found = self.direction_of(torch.cat(list(stack.values())))
            directions |= zip(stack, found.split([len(v) for v in stack.values()]), strict=True)
        return directions

    @property
    def _slots(self) -> dict[str, Shapes]:
        return {"momentum": self.matrix_shapes} | dict.fromkeys(self._rule.slots, self.other_shapes)

    def _parted(self, flat: Tensor) -> tuple[Tensor, Tensor]:
        """Copy a vector like the weights into the matrices' values and the others'."""
        parts: dict[bool, list[Tensor]] = {True: [], False: []}
        pieces = flat.split([size for _, size in self._runs])
        for (is_matrix, _), piece in zip(self._runs, pieces, strict=True):
            parts[is_matrix].append(piece)
        return torch.cat(parts[True] or [flat[:0]]), torch.cat(parts[False] or [flat[:0]])

    def _parted_piece(self, piece: slice) -> tuple[slice, slice]:
        """Where a piece of the weights lies among the matrices' values, and among the others'."""
        before = [shapes_within(self.shapes, slice(0, edge)) for edge in (piece.start, piece.stop)]
        of_matrices, of_others = (
            slice(*(_size(shapes[name] for name in names) for shapes in before))
            for names in (self.matrix_shapes, self.other_shapes)
        )
        return of_matrices, of_others


def choose_matrices(spec: MuonSpec, shapes: Shapes, found: Matrices) -> dict[str, Matrix]:
    """The parameters that Muon updates: the hidden matrices, unless a group says otherwise."""
    problems, chosen = Problems(), {}
    rules = [None, *(group.rule for group in spec.groups)]
    for name, group in assign_groups(spec.groups, list(shapes)).items():
        if rules[group] == "muon" and len(shapes[name]) < 2:
            reason = f"{name} is no matrix, so it cannot have rule: muon. Narrow the pattern."
            problems.add("optimizer.groups", reason)
            break
        if rules[group] == "muon" or (rules[group] is None and name in found.hidden):
            chosen[name] = found.shapes[name]
    if not chosen and not problems.found:
        problems.add(
            "optimizer.type",
            "muon is for hidden matrices, and none is trained here. Use optimizer=adamw, or name "
            "some: optimizer.groups=[{match: PATTERN, rule: muon}].",
        )
    problems.raise_if_any()
    return chosen


def _accumulate(momentum: Tensor, gradient: Tensor, kept: Tensor | float) -> None:
    momentum.sub_(gradient).mul_(kept).add_(gradient)


def _views(flat: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    return by_name(flat, shapes) if shapes else {}


def _size(shapes: Iterable[torch.Size]) -> int:
    return sum(shape.numel() for shape in shapes)
