"""The model of `data.fold=all`: a bag, with a member for each fold that never trains on that fold.

Called with `fold_member=K`, a bag is that member alone. Otherwise it gives the outputs of all
members in training, and their mean in evaluation.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.runtime.calling import Outputs, map_tensors
from trainer.runtime.names import MEMBER_PREFIX
from trainer.signature import BY_FOLD, FOLD_MEMBER
from trainer.torch_internals import tree_map

_SEED_STRIDE = 0x9E3779B1  # odd, as torch's generator reads only 32 bits of a seed


class Bag(nn.Module):
    """Copies of any model, each with its own weights and batch statistics."""

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.fold_members = nn.ModuleList(members)

    def forward(self, *args: Tensor, **kwargs: Any) -> Outputs:
        if (member := kwargs.pop(FOLD_MEMBER, None)) is not None:
            return self.fold_members[member](*args, **kwargs)
        return [each(*args, **kwargs) for each in self.fold_members]


def member_seeds(seed: int, count: int) -> list[int]:
    """A seed for each member. The first starts as a single model would."""
    return [seed + at * _SEED_STRIDE for at in range(count)]


def members_of(model: nn.Module) -> Sequence[nn.Module]:
    """The copies in a `Bag`, or else the model itself."""
    return list(model.fold_members) if isinstance(model, Bag) else [model]


def tensors_of_member(tensors: Mapping[str, Tensor], member: int) -> dict[str, Tensor]:
    """Pick one copy's from the tensors of a `Bag`, going round if it has fewer. Others stay."""
    by_member: dict[int, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if not (prefix := MEMBER_PREFIX.match(name)):
            return dict(tensors)
        by_member.setdefault(int(prefix[1]), {})[name[prefix.end() :]] = tensor
    return by_member[sorted(by_member)[member % len(by_member)]] if by_member else {}


def join_members(model: nn.Module, mean: Callable[[Outputs], Outputs]) -> None:
    """Make a bag answer with its members' `mean`, adding nothing to its `state_dict`."""
    model.register_forward_hook(_JoinHook(mean), with_kwargs=True)


@dataclass(frozen=True)
class _JoinHook:
    """Marks the outputs of all members in training, and averages them in evaluation."""

    mean: Callable[[Outputs], Outputs]

    def __call__(
        self, model: nn.Module, args: Any, kwargs: Mapping[str, Any], outputs: Outputs
    ) -> Outputs:
        if kwargs.get(FOLD_MEMBER) is not None:
            return outputs
        if model.training:
            return {BY_FOLD: outputs}
        if isinstance(model, Bag):
            return self.mean(tree_map(_stacked, *outputs))
        return self.mean(map_tensors(lambda tensor: tensor.movedim(1, 0), outputs))


def _stacked(*leaves: Any) -> Any:
    if isinstance(leaves[0], Tensor):
        return torch.stack(leaves)
    return sum(leaves) / len(leaves) if isinstance(leaves[0], float) else leaves[0]
