"""Gradient centralization: each row of a weight's gradient loses its mean. As in MindSpore."""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.errors import Problems, did_you_mean
from trainer.runtime.names import matches

_KEY = "optimizer.centralize"
_MULTIPLE = 16
_RULE = f"a weight of 2 or more axes whose second, its inputs, is a multiple of {_MULTIPLE} long"


def centralized_names(wanted: bool | list[str], shapes: Mapping[str, torch.Size]) -> list[str]:
    """The parameters that `optimizer.centralize` names, and whose shape suits it."""
    patterns = ["*"] * wanted if isinstance(wanted, bool) else wanted
    return [
        name
        for name, shape in shapes.items()
        if len(shape) > 1
        and shape[1] % _MULTIPLE == 0
        and any(matches(name, pattern) for pattern in patterns)
    ]


def check_centralize(wanted: bool | list[str], shapes: Mapping[str, torch.Size]) -> None:
    """Refuse a setting or a pattern that would centralize nothing."""
    problems = Problems()
    if wanted is True and not centralized_names(wanted, shapes):
        problems.add(_KEY, f"It is for {_RULE}, and none is trained. Leave it out.")
    for pattern in [] if isinstance(wanted, bool) else wanted:
        if not centralized_names([pattern], shapes):
            hint = did_you_mean(pattern, centralized_names(True, shapes))
            problems.add(_KEY, f'It is for {_RULE}, and "{pattern}" matches none.{hint}')
    problems.raise_if_any()


def centralize(gradient: Tensor) -> Tensor:
    """Subtract the mean over all axes but the first."""
    return gradient - gradient.mean(tuple(range(1, gradient.ndim)), keepdim=True)
