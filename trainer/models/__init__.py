"""Networks. Each is a plain `nn.Module` from one batch of inputs to one of outputs.

The module named after a `model.type` has

- `build(spec, signature, blueprint) -> nn.Module`, which reads no file, and may have
- `design(spec, signature) -> dict`: the blueprint, plain JSON. It is made once for a new run and
  saved with it, for what `auto` sizes came to, or a pretrained model's own config;
- `advise(spec, signature) -> Advice`;
- `parallel_plan(spec) -> ParallelPlan`: where tensor parallelism and a pipeline divide it;
- `column_axes(signature, blueprint, names) -> Axes`, if it reorders a table's inputs;
- `load_pretrained(model, spec) -> None`, called only when a run starts from step 0.
"""

import contextlib
from fnmatch import fnmatchcase
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn

from trainer.errors import Problems, did_you_mean, refuse
from trainer.layout.parallel_plan import ParallelPlan
from trainer.models.image_input import take_images
from trainer.schema.model import ModelSpec
from trainer.signature import Advice, ImageInputs, Signature

MAX_PARAMETERS = 2**31

Blueprint = dict[str, Any]


def maker_of(spec: ModelSpec) -> ModuleType:
    return import_module(f"{__name__}.{spec.type}")


def design_model(spec: ModelSpec, signature: Signature) -> Blueprint:
    design = getattr(maker_of(spec), "design", None)
    return design(spec, signature) if design else {}


def advise(spec: ModelSpec, signature: Signature) -> Advice:
    advice = getattr(maker_of(spec), "advise", None)
    return advice(spec, signature) if advice else Advice()


def parallel_plan_of(spec: ModelSpec) -> ParallelPlan:
    parallel_plan = getattr(maker_of(spec), "parallel_plan", None)
    return parallel_plan(spec) if parallel_plan else ParallelPlan()


def load_pretrained(model: nn.Module, spec: ModelSpec) -> None:
    if load := getattr(maker_of(spec), "load_pretrained", None):
        load(model, spec)


def build_model(
    spec: ModelSpec, signature: Signature, blueprint: Blueprint, seed: int
) -> nn.Module:
    """A model on the CPU, whose initial weights depend only on the arguments."""
    build, size = maker_of(spec).build, 0
    # A model that computes with values while it is built cannot be sized without its memory.
    with torch.device("meta"), contextlib.suppress(RuntimeError):
        size = sum(
            parameter.numel() for parameter in build(spec, signature, blueprint).parameters()
        )
    if size > MAX_PARAMETERS:
        raise refuse(
            "model",
            f"That is {size:,} parameters; the limit is 2^31 for one worker. "
            "parallel.shard divides them among several.",
        )
    return construct_model(spec, signature, blueprint, seed)


def construct_model(
    spec: ModelSpec, signature: Signature, blueprint: Blueprint, seed: int
) -> nn.Module:
    """Of any size, on the default device."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model: nn.Module = maker_of(spec).build(spec, signature, blueprint)
    if isinstance(signature.inputs, ImageInputs):
        take_images(model, signature.inputs)
    _freeze(model, spec.freeze)
    return model.train()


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
