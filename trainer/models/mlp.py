"""The multilayer perceptron."""

import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from torch import nn

from trainer.errors import refuse
from trainer.layout.parallel_plan import ParallelPlan
from trainer.models.axes import Axes
from trainer.models.embeddings import EmbeddedInputs, embedded_names, id_columns
from trainer.schema.model import MlpSpec
from trainer.signature import Signature, TableInputs, TokenInputs

EMBEDS = True

_ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}
_NORMS = {"layer": nn.LayerNorm, "batch": nn.BatchNorm1d}


def build(spec: MlpSpec, signature: Signature, blueprint: dict[str, Any]) -> nn.Module:
    if isinstance(signature.inputs, TokenInputs):
        raise refuse("model.type", "mlp cannot read text. Use gpt, text_classifier or huggingface.")
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    if len(signature.inputs.shape) > 1:
        layers["flatten"] = nn.Flatten()
    width = math.prod(signature.inputs.shape)
    if isinstance(signature.inputs, TableInputs) and id_columns(signature.inputs):
        embedded = EmbeddedInputs(signature.inputs, spec.embedding_width, spec.id_dropout)
        layers["embeddings"], width = embedded, embedded.width
    for number, hidden in enumerate(spec.hidden, start=1):
        layers[f"fc{number}"] = nn.Linear(width, hidden)
        if spec.norm != "none":
            layers[f"norm{number}"] = _NORMS[spec.norm](hidden)
        layers[f"activation{number}"] = _ACTIVATIONS[spec.activation]()
        if spec.dropout:
            layers[f"dropout{number}"] = nn.Dropout(spec.dropout)
        width = hidden
    layers[f"fc{len(spec.hidden) + 1}"] = nn.Linear(width, signature.outputs)
    return nn.Sequential(layers)


def design(spec: MlpSpec, signature: Signature) -> dict[str, Any]:
    return {"embedding_width": spec.embedding_width} if id_columns(signature.inputs) else {}


def column_axes(signature: Signature, blueprint: dict[str, Any], names: list[Hashable]) -> Axes:
    width = blueprint.get("embedding_width", 0)
    return {("fc1.weight", 1): embedded_names(signature.inputs, names, width)}


def parallel_plan(spec: MlpSpec) -> ParallelPlan:
    layers = [f"fc{number}" for number in range(1, len(spec.hidden) + 2)]
    if spec.norm != "none":  # it needs all of a layer's outputs, so each layer gathers them
        return ParallelPlan(columns=layers[:-1], layers=layers)
    return ParallelPlan(columns=layers[:-1:2], rows=layers[1::2], layers=layers)
