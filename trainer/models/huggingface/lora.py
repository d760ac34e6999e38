"""Low-rank adaptation, through peft."""

import warnings
from typing import Any

from torch import nn

from trainer.errors import Problems, did_you_mean
from trainer.extras import require
from trainer.models.huggingface.head import head_modules
from trainer.schema.model.huggingface import LoraSpec


def add_lora(model: Any, spec: LoraSpec, train_head: bool) -> None:
    """Add adapters in place. An adapted layer's own weights move to `NAME.base_layer`."""
    require("model.lora", "huggingface", "peft")
    from peft import LoraConfig, inject_adapter_in_model

    body = {p for layer in _body(model) for p in layer.parameters(recurse=False)}
    head = [parameter for parameter in model.parameters() if parameter not in body]
    config = LoraConfig(
        r=spec.rank,
        lora_alpha=spec.alpha,
        lora_dropout=spec.dropout,
        target_modules=_targets(model, spec.targets),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects it for each layer
        inject_adapter_in_model(config, model)
    for parameter in head:
        parameter.requires_grad_(train_head)


def reset_adapters(model: Any) -> None:
    """Give the adapters their first values, with which they add nothing."""
    from peft.tuners.lora import LoraLayer

    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.reset_lora_parameters("default", True)


def _body(model: Any) -> set[nn.Module]:
    return set(model.base_model.modules()) - head_modules(model)


def _targets(model: Any, endings: list[str]) -> list[str]:
    from transformers.pytorch_utils import Conv1D

    body = _body(model) - {model.get_output_embeddings()}  # T5 is its own body
    kinds = (nn.Linear, Conv1D, nn.Conv2d) if endings else (nn.Linear, Conv1D)
    layers = [n for n, layer in model.named_modules() if layer in body and isinstance(layer, kinds)]
    if not layers:
        # peft would not follow a subclass's padding or standardizing, nor merge into groups.
        plain = {layer for layer in body if type(layer) is nn.Conv2d and layer.groups == 1}
        layers = [name for name, layer in model.named_modules() if layer in plain]
    known = sorted({name.rpartition(".")[2] for name in layers})
    problems, chosen = Problems(), [] if endings else layers
    if not layers:
        problems.add("model.lora.targets", "The model has no layer that takes an adapter.")
    for ending in endings:
        matched = [name for name in layers if f".{name}".endswith(f".{ending}")]
        if not matched:
            problems.add(
                "model.lora.targets",
                f'No layer\'s name ends in "{ending}".{did_you_mean(ending, known)}'
                f"\nThe model has: {', '.join(known)}",
            )
        chosen += matched
    problems.raise_if_any()
    return chosen
