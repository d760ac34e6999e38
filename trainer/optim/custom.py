"""A third-party `torch.optim.Optimizer`, made to act as a function of its state.

Each update builds a new instance on copies, so the state is all in the slots, where checkpoints
and replicas find it, and a failed update changes nothing.
"""

from typing import Any

import torch
from torch import Tensor

from trainer.errors import InputError, RunError, refuse
from trainer.optim.optimizer import Optimizer, Shapes, assign_groups, by_name
from trainer.optim.rules import Tensors
from trainer.plugins import Plugin, describe
from trainer.schema.optimizer import CustomOptimizerSpec
from trainer.torch_internals import skip_capture_check

Place = tuple[dict[str, Any], str]
"""Where an instance keeps one piece of its state."""


class CustomOptimizer(Optimizer):
    """Runs the `torch.optim` class that `optimizer._target_` names."""

    def __init__(self, spec: CustomOptimizerSpec, shapes: Shapes) -> None:
        super().__init__(shapes, spec.clip_norm)
        self._spec = spec
        self._plugin = Plugin("optimizer", spec, {"lr": spec.lr}, positional=1)
        self._group_of = assign_groups(spec.groups, list(shapes))
        self._example: dict[str, Any] = {}
        self._device: torch.device | None = None
        self.new_slots(torch.empty(0, device="meta"))

    def _state_after_a_step(self, device: torch.device) -> dict[str, Any]:
        """The form of an instance's state on `device`. It makes none before its first step."""
        ones = torch.ones(sum(shape.numel() for shape in self.shapes.values()), device=device)
        try:
            trial, parameters = self._instance(ones.clone(), ones, factor=1.0)
            skip_capture_check(trial)
            trial.step()
        except InputError:
            raise
        except Exception as error:
            raise refuse(
                "optimizer", f"A step of {self._spec.target} raised {describe(error)}"
            ) from None
        example = {n: holder[key] for n, (holder, key) in _places(trial, parameters).items()}
        if odd := [n for n, v in example.items() if not isinstance(v, Tensor | int | float)]:
            raise refuse(
                "optimizer", f"Its state {odd[0]} is no tensor or number, so cannot be saved."
            )
        # A step count is on the host, unless the optimizer is fused or capturable.
        return {
            n: v.new_zeros(()).expand(v.shape) if isinstance(v, Tensor) else v
            for n, v in example.items()
        }

    def over(self, shapes: Shapes) -> "CustomOptimizer":
        return CustomOptimizer(self._spec, shapes)

    def new_slots(self, weights: Tensor) -> list[Tensor]:
        device = torch.device("cpu") if weights.is_meta else weights.device
        if device != self._device:
            self._example, self._device = self._state_after_a_step(device), device
        forms = map(_tensor, self._example.values())
        return [weights.new_zeros(form.shape, dtype=form.dtype) for form in forms]

    def name_slots(self, slots: Tensors) -> dict[str, Tensor]:
        return dict(zip(self._example, slots, strict=True))

    def numbers(self, update: int, factor: float) -> list[float]:
        return [factor, float(update > 1)]

    def update(self, weights: Tensor, gradient: Tensor, slots: Tensors, numbers: Tensors) -> None:
        factor, has_state = map(float, numbers)
        moved = weights.clone()
        instance, parameters = self._instance(moved, gradient, factor)
        for (name, example), slot in zip(
            self._example.items(), slots if has_state else (), strict=False
        ):
            key, _, owner = name.partition("/")
            holder = (
                instance.state[parameters[owner]]
                if owner in parameters
                else _group(instance, owner)
            )
            if isinstance(example, Tensor):
                holder[key] = slot.to(example.device, copy=True)
            else:
                holder[key] = _number(slot, like=example)
        instance.step()
        places = _places(instance, parameters)
        if places.keys() != self._example.keys():
            raise RunError(
                f"The state of {self._spec.target} changes its form, so cannot be saved."
            )
        weights.copy_(moved)
        for name, slot in zip(self._example, slots, strict=True):
            holder, key = places[name]
            slot.copy_(_tensor(holder[key]))

    def _instance(
        self, weights: Tensor, gradient: Tensor, factor: float
    ) -> tuple[Any, dict[str, Tensor]]:
        """Make an instance on views of `weights`, and return it with its parameters."""
        parameters: dict[str, Tensor] = {
            name: torch.nn.Parameter(view) for name, view in by_name(weights, self.shapes).items()
        }
        for name, view in by_name(gradient, self.shapes).items():
            parameters[name].grad = view
        settings = [
            {},
            *(g.model_dump(exclude={"match"}, exclude_none=True) for g in self._spec.groups),
        ]
        groups = [
            {"params": members, **own}
            for number, own in enumerate(settings)
            if (members := [p for name, p in parameters.items() if self._group_of[name] == number])
        ]
        instance = self._plugin.create(groups)
        for group in instance.param_groups:
            if group.get("lr") is not None:
                group["lr"] *= factor
        return instance, parameters


def _places(instance: Any, parameters: dict[str, Tensor]) -> dict[str, Place]:
    """Map the name of each piece of an instance's state to where it is kept.

    That includes the groups' numbers, in which some optimizers keep theirs.
    """
    places: dict[str, Place] = {}
    for name, parameter in parameters.items():
        state = instance.state.get(parameter, {})
        places |= {f"{key}/{name}": (state, key) for key in state if state[key] is not None}
    for number, group in enumerate(instance.param_groups):
        for key, value in group.items():
            if key != "lr" and (isinstance(value, Tensor) or type(value) in (int, float)):
                places[f"{key}/group {number}"] = (group, key)
    return places


def _group(instance: Any, owner: str) -> dict[str, Any]:
    group: dict[str, Any] = instance.param_groups[int(owner.removeprefix("group "))]
    return group


def _tensor(value: Tensor | float) -> Tensor:
    return value.detach() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)


def _number(slot: Tensor, like: float) -> float:
    value = float(slot)
    return int(value) if isinstance(like, int) and value.is_integer() else value
