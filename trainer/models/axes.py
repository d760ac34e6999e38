"""Finds the axes of a model's tensors that run over its inputs, tokens and outputs."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Literal

import torch

from trainer.errors import InputError
from trainer.models import Blueprint, construct_model, design_model, module_of
from trainer.schema.model import ModelSpec
from trainer.signature import Block, Signature, TableInputs, TokenInputs

Role = Literal["columns", "tokens", "outputs"]
Axes = dict[tuple[str, int], list[Hashable]]
"""By a tensor's name and dimension, the name of each index along it."""


def axes_of(
    spec: ModelSpec, signature: Signature, blueprint: Blueprint, role: Role, names: list[Hashable]
) -> Axes:
    """Find the axes that have an index for each of `names`.

    The model is built with one more of them, to see what grows. An axis of hard-coded size is not
    found.
    """
    if role == "columns" and (own := getattr(module_of(spec, blueprint), "column_axes", None)):
        axes: Axes = own(signature, blueprint, names)
        return axes
    try:
        signatures = signature, _with_one_more(signature, role)
        shapes, grown = (_shapes(spec, each, blueprint) for each in signatures)
    except (InputError, RuntimeError):
        return {}
    return {
        (name, dimension): names
        for name, shape in shapes.items()
        for dimension, sizes in enumerate(zip(shape, grown.get(name, shape), strict=False))
        if sizes == (len(names), len(names) + 1)
    }


def _with_one_more(signature: Signature, role: Role) -> Signature:
    inputs, outputs = signature.inputs, signature.outputs
    if role == "columns" and isinstance(inputs, TableInputs):
        inputs = replace(inputs, blocks=(*inputs.blocks, Block("flag", 1)))
    if role == "tokens" and isinstance(inputs, TokenInputs):
        inputs = replace(inputs, vocabulary=inputs.vocabulary + 1)
    if role == "outputs" or signature.task == "language_model":
        outputs += 1
    return replace(signature, inputs=inputs, outputs=outputs)


def _shapes(spec: ModelSpec, signature: Signature, like: Blueprint) -> dict[str, torch.Size]:
    blueprint = design_model(spec, signature, like)
    with torch.device("meta"):
        model = construct_model(spec, signature, blueprint, seed=0)
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
