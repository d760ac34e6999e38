"""Networks. Each is a plain `nn.Module` that knows nothing of the engine."""

from fnmatch import fnmatchcase

import torch
from torch import nn

from trainer.errors import Problems, did_you_mean, refuse
from trainer.models.mlp import mlp
from trainer.spec.model import ModelSpec

MAX_PARAMETERS = 2**31


def build_model(
    spec: ModelSpec, input_shape: tuple[int, ...], output_width: int, seed: int
) -> nn.Module:
    """A model on the CPU, whose initial weights depend only on the arguments."""
    (input_width,) = input_shape
    with torch.device("meta"):
        size = sum(p.numel() for p in mlp(spec, input_width, output_width).parameters())
    if size > MAX_PARAMETERS:
        raise refuse("model.hidden", f"That is {size:,} parameters; the limit is 2^31.")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = mlp(spec, input_width, output_width)
    _freeze(model, spec.freeze)
    return model


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    problems = Problems()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        matched = [name for name in parameters if fnmatchcase(name, pattern)]
        if not matched:
            hint = did_you_mean(pattern, parameters)
            problems.add("model.freeze", f'"{pattern}" matches no parameter.{hint}')
        for name in matched:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        problems.add("model.freeze", "It freezes every parameter, so nothing is left to train.")
    problems.raise_if_any()
