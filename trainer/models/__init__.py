"""Builds a run's network, a plain `nn.Module`, from its spec and the data's signature.

A model is a node in `schema/model/` and the module here that is named after its `model.type`.
That module has `build(spec, signature, blueprint) -> nn.Module`, which reads no file. It may have

- `ANY_DATA = True`, if it copes with data that has no target or several inputs;
- `EMBEDS = True`, if it has `Embeddings` for a table's ids;
- `design(spec, signature) -> dict`: the blueprint, plain JSON. It is made once for a new run and
  saved with it, for what `auto` sizes came to, or a pretrained model's own config;
- `advise(spec, signature) -> Advice`;
- `advise_design(spec, signature, blueprint) -> Advice | None`: advice that goes before that;
- `earlier_design(blueprint) -> module | None`: the module that takes its place, with these same
  functions, for a blueprint that an earlier version stored;
- `default_folds(spec, signature) -> int`: the folds of a new run that is given no validation set;
- `FOLDS_TOGETHER = True`, if it builds all `signature.folds` members of a bag itself. Its `forward`
  then takes `fold` in training and `fold_member` (see `bag.py`), and without the latter gives
  outputs of `[examples, members, ...]`. Each member's tensors lie along their first axis;
- `parallel_plan(spec) -> ParallelPlan`: where tensor parallelism and a pipeline divide it;
- `column_axes(signature, blueprint, names) -> Axes`, if it reorders a table's inputs;
- `can_pack(spec) -> bool`, if it is a language model that may let packed conversations leak;
- `load_pretrained(model, spec) -> None`, called only when a run starts from step 0, and then
  `has_local_weights(spec) -> bool`.
"""

import contextlib
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from importlib import import_module
from types import MethodType, ModuleType
from typing import Any, cast

import psutil
import torch
from torch import nn

from trainer.errors import Problems, did_you_mean, refuse
from trainer.layout.parallel_plan import ParallelPlan
from trainer.models.bag import Bag, member_seeds, members_of
from trainer.models.embeddings import id_columns
from trainer.models.image_input import take_images
from trainer.schema.model import ModelSpec
from trainer.signature import Advice, ArrayInputs, ImageInputs, Signature, TableInputs, TokenInputs

MAX_PARAMETERS = 2**31
"""That one worker trains."""
_MOST_CHECKED_PARAMETERS = 2**29
_PLANNED_TYPES = ("huggingface", "decoder", "gpt")
"""Above that size, `mode=check` runs no batch through these, and plans from their shapes."""

Blueprint = dict[str, Any]


def module_of(spec: ModelSpec, blueprint: Blueprint | None = None) -> ModuleType:
    """The module that implements this type of model, as it was when `blueprint` was made."""
    module = import_module(f"{__name__}.{spec.type}")
    earlier = getattr(module, "earlier_design", None)
    return (earlier and blueprint and earlier(blueprint)) or module


def _module_for(
    spec: ModelSpec, signature: Signature, blueprint: Blueprint | None = None
) -> ModuleType:
    """The model's module. Refuses data that the model cannot be built for."""
    module = module_of(spec, blueprint)
    if getattr(module, "ANY_DATA", False):
        return module
    if not has_one_input(signature):
        raise refuse(
            "model.type",
            f"{spec.type} takes one input, and these examples have several. Name a model of your "
            "own in model._target_: its forward gets the fields that it names.",
        )
    if signature.task == "none":
        raise refuse(
            "model.type",
            f"{spec.type} predicts a label, and this data has none. Set data.label, or name a "
            "model of your own in model._target_, with task=from_model or task._target_.",
        )
    if id_columns(signature.inputs) and not embeds_ids(spec, blueprint):
        raise refuse("model.type", f"{spec.type} takes no embedding column. Use tabular or mlp.")
    return module


def embeds_ids(spec: ModelSpec, blueprint: Blueprint | None = None) -> bool:
    """Whether the model learns a vector for each id of an `embedding` column."""
    return getattr(module_of(spec, blueprint), "EMBEDS", False)


def has_one_input(signature: Signature) -> bool:
    return isinstance(signature.inputs, ArrayInputs | TableInputs | ImageInputs | TokenInputs)


def design_model(spec: ModelSpec, signature: Signature, like: Blueprint | None = None) -> Blueprint:
    """Make a new run's blueprint: what the model needs besides its spec to be built again."""
    design = getattr(_module_for(spec, signature, like), "design", None)
    return design(spec, signature) if design else {}


def advise(spec: ModelSpec, signature: Signature, blueprint: Blueprint | None = None) -> Advice:
    """The training settings that the model recommends for this data."""
    module = _module_for(spec, signature, blueprint)
    by_design, advice = (getattr(module, name, None) for name in ("advise_design", "advise"))
    if by_design and blueprint and (found := by_design(spec, signature, blueprint)):
        return cast(Advice, found)
    return advice(spec, signature) if advice else Advice()


def default_folds(spec: ModelSpec, signature: Signature) -> int:
    """The number of folds under which the model wants `data.fold=all` for this data, or 0."""
    folds = getattr(_module_for(spec, signature), "default_folds", None)
    return folds(spec, signature) if folds else 0


def _copies(spec: ModelSpec, signature: Signature, blueprint: Blueprint) -> int:
    """The members of the model's `Bag`, or 0 if it needs none."""
    together = getattr(module_of(spec, blueprint), "FOLDS_TOGETHER", False)
    return 0 if together else signature.folds


def parallel_plan_of(spec: ModelSpec) -> ParallelPlan:
    """Where the model says that tensor parallelism and a pipeline may divide it."""
    parallel_plan = getattr(module_of(spec), "parallel_plan", None)
    return parallel_plan(spec) if parallel_plan else ParallelPlan()


def can_pack(spec: ModelSpec) -> bool:
    """Whether the model is known to keep the conversations of a packed row apart."""
    packs = getattr(module_of(spec), "can_pack", None)
    return bool(packs(spec)) if packs else spec.type != "custom"


def lacks_local_weights(spec: ModelSpec) -> bool:
    """Whether the model starts from pretrained weights, and they are not on this machine."""
    has_them = getattr(module_of(spec), "has_local_weights", None)
    return bool(has_them and getattr(spec, "pretrained", True) and not has_them(spec))


def load_pretrained(model: nn.Module, spec: ModelSpec) -> None:
    """Load the model's pretrained weights, if it has any."""
    if load := getattr(module_of(spec), "load_pretrained", None):
        for member in members_of(model):
            load(member, spec)


def build_model(
    spec: ModelSpec,
    signature: Signature,
    blueprint: Blueprint,
    seed: int,
    keep_eval: bool = False,
    planning: bool = False,
) -> nn.Module:
    """Build a model for one worker, on the CPU. Its weights depend only on the arguments.

    For `planning`, a large transformer is left on the meta device.
    """
    construct = partial(construct_model, spec, signature, blueprint, seed, keep_eval)
    shapes = nn.Module()
    # A model that computes with values while it is built cannot be sized without its memory.
    with torch.device("meta"), contextlib.suppress(RuntimeError):
        shapes = construct()
    parameters = list(shapes.parameters())
    if (trained := sum(p.numel() for p in parameters if p.requires_grad)) > MAX_PARAMETERS:
        raise refuse(
            "model",
            f"That is {trained:,} parameters to train; the limit is 2^31 for one worker. "
            "parallel.shard divides them among several.",
        )
    is_large = sum(parameter.numel() for parameter in parameters) > _MOST_CHECKED_PARAMETERS
    if planning and is_large and spec.type in _PLANNED_TYPES:
        return shapes
    if (size := sum(p.nbytes for p in parameters)) > (memory := psutil.virtual_memory().total):
        raise refuse(
            "model",
            f"Its weights take {size / 1e9:,.1f} GB, and this host has {memory / 1e9:,.1f} GB of "
            "memory. parallel.shard divides them among several workers.",
        )
    return construct()


def construct_model(
    spec: ModelSpec, signature: Signature, blueprint: Blueprint, seed: int, keep_eval: bool = False
) -> nn.Module:
    """Build a model of any size, on the default device, and freeze what `model.freeze` names.

    With `keep_eval`, a frozen part that was built in evaluation mode, such as a teacher, stays so.
    """
    if count := _copies(spec, signature, blueprint):
        one, seeds = replace(signature, folds=0), member_seeds(seed, count)
        return Bag(construct_model(spec, one, blueprint, each, keep_eval) for each in seeds)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        build = _module_for(spec, signature, blueprint).build
        model: nn.Module = build(spec, signature, blueprint)
    if isinstance(signature.inputs, ImageInputs):
        take_images(model, signature.inputs)
    _freeze(model, spec.freeze)
    if keep_eval:
        _keep_frozen_parts_in_eval(model)
    return model.train()


def _keep_frozen_parts_in_eval(module: nn.Module) -> None:
    """Stop `train()` from turning on a teacher's dropout, and from moving its batch statistics."""
    if module.training:
        for child in module.children():
            _keep_frozen_parts_in_eval(child)
    elif {parameter.requires_grad for parameter in module.parameters()} == {False}:
        vars(module)["train"] = MethodType(_stay_in_eval, module)


def _stay_in_eval(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)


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
